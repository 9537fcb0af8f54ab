# Fine-tunes the quick start's codec for LPIPS, at the rate that it had. Train `quickstart` first.
base: quickstart
name: perceptual
init_from: runs/quickstart
steps: 400
steps_per_epoch: 200
task: {distortion: {mse: 1, lpips: 1}, lmbda: 0.0022, target_bpp: 0.265}
loaders:
  train: {batch_size: 2}
  valid: {crop: 256}
optimizers:
  net: {lr: 1e-3}
schedulers:
  net: {warmup: 20}
