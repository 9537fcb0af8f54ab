format_version: 1
name: staged
root: stored
seed: 0
steps: 16
steps_per_epoch: 6
model:
  type: bmshj2018-factorized
  N: 4
  M: 6
task:
  type: image
  lmbda: 0.05
  distortion: mse
  pad_multiple: 64
  target_bpp: 0.1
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
  valid:
    path: shapes/test
    batch_size: 1
    workers: 0
    every: 1
optimizers:
  net:
    type: adam
    lr: 0.001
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
  rd_plot:
    type: rd_plot
    references: true
  progress:
    type: progress
    seconds: 30.0
  stop:
    type: old_stop.Stop
    step: 9
  provenance: null
  pictures: null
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
  graph: true
  fast_layers: true
stages:
  first:
    steps: 6
  second:
    steps: 8
    freeze:
    - g_a
    task:
      type: adversarial
      weight: 0.1
    models:
      discriminator:
        type: patch-discriminator
        width: 2
    optimizers:
      discriminator:
        type: adam
        lr: 0.0002
  third:
    steps: 2
accumulate: 1
phase: all
log_every: 1
checkpoint_minutes: 10.0
