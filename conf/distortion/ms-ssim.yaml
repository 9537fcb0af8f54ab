# CompressAI's qualities 1 to 8: 2.4, 4.58, 8.73, 16.64, 31.73, 60.5, 115.37, 220.
# Crops must be larger than 160 pixels.
task: {distortion: ms-ssim, lmbda: 16.64}
