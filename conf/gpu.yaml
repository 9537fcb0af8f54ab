# One rate point on a GPU. Add your folders: loaders.train.path=... loaders.valid.path=...
# A step takes milliseconds, so epochs are long, to keep validation and checkpoints rare.
base: models/bmshj2018-hyperprior
steps: 500000
steps_per_epoch: 10000
init: {transforms: klt}
engine: {device: cuda}
loaders:
  train: {path: photos/train, crop: 256, batch_size: 16}
  valid: {path: photos/valid, limit: 100}
callbacks:
  ema: {}
