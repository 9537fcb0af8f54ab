name: v2
steps: 300
root: stored
log_every: 100
optimizers: {net: {lr: 1e-2}}
steps_per_epoch: 150
model: {type: bmshj2018-factorized, N: 4, M: 6}
loaders:
  train: {path: "sample:train", crop: 64, batch_size: 2}
  valid: {path: "sample:test", crop: 64}
  infer: {path: photos, every: 1}
callbacks: {provenance: null, pictures: null}
loggers: {aim: null, tensorboard: null, media: null}
engine: {device: cpu}
