# He et al. 2021: cheng2020-anchor with a context model that decodes in two passes.
model: {type: cheng2020-anchor-checkerboard, N: 192}
