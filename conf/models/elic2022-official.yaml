# He et al. 2022 (ELIC).
model: {type: elic2022-official, N: 192, M: 320}
