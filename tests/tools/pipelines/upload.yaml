version: 1
name: bound by upload
params: {n: 16777216, kept: 1048576}
inputs: [x]
outputs: [y]
nodes:
  - {allocate: x, shape: [n], dtype: float32, init: {random: uniform}}
  - {allocate: doubled, like: x}
  - {allocate: y, shape: [kept], dtype: float32}
  - {kernel: twice, source: ../kernels.cu, threads: [n], args: [x, doubled, n]}
  - {kernel: churn, source: ../kernels.cu, threads: [kept], args: [doubled, y, kept, 1000]}
