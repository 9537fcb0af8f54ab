base: finished.yaml
name: study
steps: 150
model: {type: lapped-dct, N: 2, M: 48}
optimizers: {net: {type: adam, lr: 1e-2}}
loaders: {valid: null}
callbacks: {rd_plot: null, ema: null}
loggers: {csv: null}
sweep: {task.lmbda: [0.0005, 0.01]}
study: {anchors: [jpeg], jobs: 1}
