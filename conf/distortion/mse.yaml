# CompressAI's qualities 1 to 8: 0.0018, 0.0035, 0.0067, 0.013, 0.025, 0.0483, 0.0932, 0.18.
task: {distortion: mse, lmbda: 0.013}
