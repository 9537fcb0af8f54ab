# Fine-tunes the quick start's codec against a critic. adversarial.py lies beside this file.
base: quickstart
name: adversarial
init_from: runs/quickstart
steps: 500
steps_per_epoch: 250
runner: {type: adversarial.AdversarialRunner, weight: 0.05}
models:
  critic: {type: adversarial.Critic, width: 32}
optimizers:
  net: {lr: 3e-4}
  critic: {type: adam, lr: 2e-4, betas: [0.5, 0.999]} # takes the model of its own name
