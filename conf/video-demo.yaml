# A small conditional video codec for eight rates, in under ten minutes on two CPU cores.
# Name a clip of at least 64x64 pixels: loaders.train.path=my.mp4
name: video-demo
model: {type: "../examples/conditional_codec.py:ConditionalCodec", levels: 8}
task:
  type: video
  rate_values: 8
  lmbdas: [0.004, 0.08]
  rate_tensor: true
  colour: ycbcr
  pixel_range: [-0.5, 0.5]
  distortion: {mse-y: 0.6, mse-u: 0.1, mse-v: 0.1, mse: 0.2}
  pad_multiple: 16
loaders:
  train: {path: clip.mp4, frames: 3, crop: 64, batch_size: 8, workers: 0}
steps_per_epoch: 500
stages:
  short: {steps: 2000}
  long: {steps: 1400, loaders: {train: {frames: 9}}}
