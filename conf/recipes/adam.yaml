# The recipe of CompressAI's example script, for comparison with published work.
# Patience counts epochs: set `epochs`, or a `steps_per_epoch` of about one pass over the data.
optimizers:
  net: {type: adam, lr: 1e-4, clip: 1.0}
  aux: {type: adam, lr: 1e-3}
schedulers:
  net: {type: plateau, factor: 0.1, patience: 10}
