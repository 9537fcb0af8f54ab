# A small codec that beats JPEG after about three minutes on two CPU cores.
name: quickstart
steps: 2500
steps_per_epoch: 500
model: {type: bmshj2018-hyperprior, N: 32, M: 48}
init: {transforms: klt}
task: {lmbda: 0.0035}
loaders:
  # Seven photos hold few colours; shuffling the channels makes up for it.
  train: {path: "sample:train", crop: 128, batch_size: 3, augment: [hflip, shuffle_channels]}
  valid: {path: "sample:test"}
  infer: {path: "sample:test", every: 2}
optimizers:
  net: {lr: 3e-3}
  aux: {lr: 1e-2}
schedulers:
  net: {warmup: 50}
