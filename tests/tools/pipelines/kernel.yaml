version: 1
name: bound by one kernel
params: {n: 1048576, rounds: 10000}
inputs: [x]
outputs: [y]
nodes:
  - {allocate: x, shape: [n], dtype: float32, init: {random: uniform}}
  - {allocate: first, like: x}
  - {allocate: y, like: x}
  - {kernel: light, function: churn, source: ../kernels.cu, threads: [n], args: [x, first, n, rounds // 12]}
  - {kernel: heavy, function: churn, source: ../kernels.cu, threads: [n], args: [first, y, n, rounds]}
