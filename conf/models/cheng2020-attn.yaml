# Cheng et al. 2020. CompressAI's zoo uses N 128 up to quality 3 (lmbda 0.0067).
model: {type: cheng2020-attn, N: 192}
