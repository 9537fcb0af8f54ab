name: finished
root: stored
steps: 300
steps_per_epoch: 150
log_every: 100
model: {type: old_net.Net, ending: "${env:ENDING}"}
task: {lmbda: 0.05}
optimizers: {net: {lr: 1e-2}}
schedulers: {net: {warmup: 10}}
loaders:
  train: {path: shapes/train, crop: 64, batch_size: 2, workers: 0}
  valid: {path: shapes/test, workers: 0}
  infer: {path: shapes/test, workers: 0}
callbacks: {provenance: null, pictures: null, ema: {decay: 0.9}}
loggers: {aim: null, tensorboard: null, media: null}
engine: {device: cpu}
