base: stopped.yaml
name: staged
steps: null
task: {target_bpp: 0.1}
optimizers: {net: {type: adam, lr: 1e-3}}
callbacks: {ema: null}
stages:
  first: {steps: 6}
  second:
    steps: 8
    freeze: [g_a]
    task: {type: adversarial, weight: 0.1}
    models: {discriminator: {type: patch-discriminator, width: 2}}
    optimizers: {discriminator: {type: adam, lr: 2e-4}}
  third: {steps: 2}
