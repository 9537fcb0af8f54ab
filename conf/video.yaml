# One rate point of ssf2020, for a GPU. Name your folders: loaders.train.path=... and so on.
# The optimiser is that of CompressAI's example for video.
base: models/ssf2020
name: video
steps: 1000000
steps_per_epoch: 10000
task: {type: video, lmbda: 0.013}
loaders:
  train: {path: vimeo_septuplet, frames: 3, crop: 256, batch_size: 8}
  valid: {path: vimeo_septuplet, frames: 3, limit: 100}
  infer: {path: uvg, frames: 32, every: 100} # for whole clips, use `evaluate`
optimizers:
  net: {type: adam, lr: 1e-4}
