# The default recipe, written out.
optimizers:
  net: {type: soap, lr: 1e-3, clip: 1.0}
  aux: {type: adam, lr: 1e-3}
schedulers:
  net: {type: warmup_decay, warmup: 200, decay: 0.5}
