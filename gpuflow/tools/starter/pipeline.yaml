# Nodes read from top to bottom. gpuflow finds the streams, events and copies by itself.
version: 1
name: starter
params: {n: 1048576, gain: 2.0} # change one with -p gain=3

inputs: [x] # give data with -i x=FILE.npy
outputs: [y] # save it with -o y=FILE.npy

nodes:
  - allocate: x
    shape: [n]
    dtype: float32
    init: {random: uniform, seed: 0} # used when there is no -i
  - {allocate: scaled, like: x}
  - {allocate: smoothed, like: x}
  - {allocate: y, like: x}

  # These two only read x, so they may run side by side.
  - kernel: scale
    source: kernels.cu
    threads: [n]
    args: [x, scaled, gain, n]
  - kernel: smooth
    source: kernels.cu
    threads: [n]
    args: [x, smoothed, n]
    tune: {block: [[128], [256], [512]]} # for gpuflow tune

  - kernel: subtract
    source: kernels.cu
    threads: [n]
    args: [scaled, smoothed, y, n]

expect:
  y: {reference: "reference.py:sharpen", rtol: 1e-5, atol: 1e-6}
