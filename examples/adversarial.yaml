# Fine-tunes the quick start's codec against the discriminator in adversarial.py, beside this file.
base: quickstart
name: two-scales
init_from: runs/quickstart
steps: 500
steps_per_epoch: 250
task: {type: adversarial, weight: 0.1}
models:
  discriminator: {type: adversarial.TwoScales, width: 32}
optimizers:
  net: {lr: 3e-4}
