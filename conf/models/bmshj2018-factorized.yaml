# Ballé et al. 2018. CompressAI's zoo uses N 192 and M 320 from quality 6 (lmbda 0.0483) on.
model: {type: bmshj2018-factorized, N: 128, M: 192}
