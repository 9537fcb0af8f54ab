# Ballé et al. 2018 at CompressAI's eight rates, for one GPU or more. Fetch the images first:
#   compressai-runner data div2k-train div2k-valid kodak tecnick clic2020-professional-valid
name: full-study
steps: 500000
steps_per_epoch: 5000
# The size that CompressAI's zoo uses at high rates, so that all eight points share one model.
model: {type: bmshj2018-hyperprior, N: 192, M: 320}
init: {transforms: klt}
task: {distortion: mse}
loaders:
  train: {path: "data:div2k-train", crop: 256, batch_size: 16}
  valid: {path: "data:div2k-valid", crop: 512}
  infer_kodak: {path: "data:kodak"}
  infer_tecnick: {path: "data:tecnick", every: 100}
  infer_clic: {path: "data:clic2020-professional-valid", every: 100}
engine: {device: cuda}
sweep:
  task.lmbda: mse
