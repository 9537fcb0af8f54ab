# What `make demo` trains: one of CompressAI's architectures, in the quick start's time.
# It is a narrow ELIC with one group of channels, so its only context is the checkerboard.
base: quickstart
name: demo
steps: 900
steps_per_epoch: 300
model: {type: elic2022-official, N: 32, M: 64, groups: [64]}
task: {lmbda: 0.0025}
loaders:
  train: {augment: [hflip, vflip, transpose, shuffle_channels]}
