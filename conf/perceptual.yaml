# Fine-tunes the quick start's codec for LPIPS, at the rate that it had. Train `quickstart` first.
base: quickstart
name: perceptual
init_from: runs/quickstart
steps: 500
steps_per_epoch: 250
task: {distortion: {mse: 1, lpips: 3}, lmbda: 0.0012, target_bpp: 0.26}
loaders:
  train: {batch_size: 1}
  valid: {crop: 256}
optimizers:
  net: {lr: 1e-3}
schedulers:
  net: {warmup: 20}
