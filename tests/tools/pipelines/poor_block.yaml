version: 1
name: a poor block size
params: {n: 1048576, rounds: 2000}
inputs: [x]
outputs: [y]
nodes:
  - {allocate: x, shape: [n], dtype: float32, init: {random: uniform}}
  - {allocate: y, like: x}
  - kernel: churn
    source: ../kernels.cu
    threads: [n]
    block: [8]
    args: [x, y, n, rounds]
    tune: {block: [[8], [32], [128], [256]]}
