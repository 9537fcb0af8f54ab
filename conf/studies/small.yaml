# A small codec at four rates: a curve, and BD-rates against JPEG and WebP.
# It needs no download, and takes some minutes on two CPU cores.
base: quickstart
name: small-study
steps: 2000
steps_per_epoch: 500
model: {type: lapped-dct, N: 32, M: 320}
init: null # this model is a linear codec already
task: {pad_mode: edge}
loaders:
  train: {batch_size: 4, augment: [hflip, vflip, transpose, shuffle_channels]}
optimizers:
  net: {type: adam, lr: 5e-3}
sweep:
  task.lmbda: [0.0035, 0.0067, 0.013, 0.025]
