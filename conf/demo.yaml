# What `make demo` trains: the best of CompressAI's architectures for three minutes on a CPU.
# It is a narrow ELIC with one group of channels, so its only context is the checkerboard.
base: quickstart
name: demo
steps: 1250
steps_per_epoch: 250
model: {type: elic2022-official, N: 32, M: 64, groups: [64]}
task: {lmbda: 0.0025}
loaders:
  train: {augment: [hflip, vflip, transpose, shuffle_channels]}
