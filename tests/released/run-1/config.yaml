format_version: 1
name: v1
root: runs
seed: 0
steps: 12
steps_per_epoch: 12
model:
  type: bmshj2018-hyperprior
  N: 4
  M: 6
task:
  type: image
  lmbda: 0.013
  distortion: mse
  pad_multiple: 64
runner:
  type: compression
loaders:
  train:
    path: sample:train
    crop: 64
    batch_size: 2
    augment:
    - hflip
  valid:
    path: sample:test
    crop: 64
    batch_size: 1
    every: 1
  infer:
    path: sample:test
    limit: 1
    every: 10
optimizers:
  net:
    type: soap
    lr: 0.001
    betas:
    - 0.9
    - 0.99
    weight_decay: 0.0
    precondition_frequency: 10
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
    warmup: 200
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
  ema:
    type: ema
    decay: 0.999
    warmup: true
  provenance: null
  pictures: null
  rd_plot: null
loggers:
  console:
    type: console
  jsonl:
    type: jsonl
  csv:
    type: csv
  media: null
  tensorboard: null
  aim: null
engine:
  device: cpu
  precision: auto
  compile: auto
accumulate: 1
phase: all
checkpoint_minutes: 10.0
