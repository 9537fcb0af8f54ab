# Eight rates from one small model, in some minutes on a CPU.
base: quickstart
name: variable-rate
model: {type: lapped-dct-vbr, N: 32, M: 512}
init: null # this model is a linear codec already
task: {type: variable_rate, pad_mode: edge}
loaders:
  train: {batch_size: 4, augment: [hflip, vflip, transpose, shuffle_channels]}
optimizers:
  net: {type: adam, lr: 5e-3}
