# Minnen et al. 2018. CompressAI's zoo uses N 192 and M 320 from quality 5 (lmbda 0.025) on.
model: {type: mbt2018-mean, N: 128, M: 192}
