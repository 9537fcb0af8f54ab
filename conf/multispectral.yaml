# A small codec for six-band scenes of 8 bits, such as Landsat 7's, in minutes on a CPU.
# It reads TIFFs or .npy files in scenes/train and scenes/test. For other data, set task.channels
# and task.peak, and model.M to about 200 for each band.
name: multispectral
steps: 1500
steps_per_epoch: 500
model: {type: lapped-dct, N: 32, M: 1200}
task: {channels: 6, peak: 255, lmbda: 0.05, pad_multiple: 16, pad_mode: edge}
loaders:
  train: {path: scenes, crop: 64, batch_size: 8, augment: [hflip, vflip, transpose]}
  valid: {path: scenes}
  infer: {path: scenes, every: 3}
optimizers:
  net: {type: adam, lr: 5e-3}
schedulers:
  net: {warmup: 50}
callbacks:
  rd_plot: {references: [jpeg2000, "jpeg2000:klt=true"]}
