# Minnen et al. 2018. CompressAI's zoo uses M 320 from quality 5 (lmbda 0.025) on.
model: {type: mbt2018, N: 192, M: 192}
