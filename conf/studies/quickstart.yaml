# The quick start's codec at four rates. It takes about half an hour on two CPU cores.
base: quickstart
name: quickstart-study
steps: 7000
steps_per_epoch: 1000
sweep:
  task.lmbda: [0.0018, 0.0035, 0.0067, 0.013]
