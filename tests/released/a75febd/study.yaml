base: v2.yaml
name: study
steps: 200
optimizers: {net: {type: adam, lr: 1e-2}}
callbacks: {rd_plot: null}
loaders: {valid: null}
loggers: {csv: null}
sweep: {task.lmbda: [0.0001, 0.02]}
study: {anchors: [jpeg], jobs: 1}
