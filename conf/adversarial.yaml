# The usual two stages at one rate: rate and distortion first, and then also a discriminator.
# It is the quick start's small codec, and needs no pretrained network.
base: quickstart
name: adversarial
task: {target_bpp: 0.25}
stages:
  rate-distortion: {steps: 2500}
  adversarial:
    steps: 1000
    task: {type: adversarial, weight: 0.1}
    models:
      discriminator: {type: patch-discriminator, width: 32}
    optimizers:
      net: {lr: 1e-3}
      discriminator: {type: adam, lr: 2e-4, betas: [0.5, 0.999]}
