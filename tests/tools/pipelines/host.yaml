version: 1
name: bound by the host
params: {n: 1048576, rounds: 1000, seconds: 0.003}
inputs: [x]
outputs: [y]
nodes:
  - {allocate: x, shape: [n], dtype: float32, init: {random: uniform}}
  - {allocate: first, like: x}
  - {allocate: y, like: x}
  - {kernel: churn, source: ../kernels.cu, threads: [n], args: [x, first, n, rounds]}
  - {call: dawdle, function: "../functions.py:dawdle", args: [first, y, seconds], writes: [y]}
