version: 1
name: bound by a loop
params: {n: 1048576, rounds: 1000}
inputs: [x]
outputs: [x]
nodes:
  - {allocate: x, shape: [n], dtype: float32, init: {random: uniform}}
  - {allocate: next, like: x}
  - repeat: 10
    nodes:
      - {kernel: churn, source: ../kernels.cu, threads: [n], args: [x, next, n, rounds]}
      - {copy: back, from: next, to: x}
