# The runner's own small model, for a CPU: a lapped DCT with a learned context model.
model: {type: lapped-dct, N: 32, M: 320}
