base: finished.yaml
name: stopped
steps: 18
steps_per_epoch: 6
log_every: 1
model: {type: bmshj2018-factorized, N: 4, M: 6}
optimizers: {net: {lr: 1e-3}}
loaders: {infer: null}
callbacks: {stop: {type: old_stop.Stop, step: 9}}
