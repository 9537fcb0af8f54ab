# Agustsson et al. 2020, for the task `video`. Its channel counts are fixed.
model: {type: ssf2020}
