# Eight rates from one small model, in some minutes on a CPU.
base: quickstart
name: variable-rate
model: {type: bmshj2018-hyperprior-vbr, N: 32, M: 48}
task: {type: variable_rate}
