format_version: 1
name: study/task.lmbda=0.01
root: stored
seed: 0
steps: 150
steps_per_epoch: 150
model:
  type: lapped-dct
  N: 2
  M: 48
task:
  type: image
  lmbda: 0.01
  distortion: mse
  pad_multiple: 64
runner:
  type: compression
loaders:
  train:
    path: shapes/train
    crop: 64
    batch_size: 2
    augment:
    - hflip
    workers: 0
  infer:
    path: shapes/test
    workers: 0
    every: 10
optimizers:
  net:
    type: adam
    lr: 0.01
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
    weight_decay: 0.0
  aux:
    type: adam
    lr: 0.001
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
    weight_decay: 0.0
schedulers:
  net:
    type: warmup_decay
    warmup: 10
    decay: 0.5
callbacks:
  model_summary:
    type: model_summary
    full: false
  timer:
    type: timer
  best:
    type: best
    top_k: 1
  progress:
    type: progress
    seconds: 30.0
  provenance: null
  pictures: null
  rd_plot: null
loggers:
  console:
    type: console
  jsonl:
    type: jsonl
  csv: null
  media: null
  tensorboard: null
  aim: null
engine:
  device: cpu
  precision: auto
  compile: auto
  graph: true
  fast_layers: true
accumulate: 1
phase: all
log_every: 100
checkpoint_minutes: 10.0
