# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# The steady temperature of a heated plate with cold edges (Poisson's equation), by Jacobi's method.
# `repeat` stops when no cell moves by `tolerance` any more. On a GPU the loop runs inside the CUDA graph,
# with no trip to the host between passes. If `passes` reaches `most_passes`, it may not have converged.
#
#   gpuflow run pipelines/jacobi/pipeline.yaml
#   gpuflow run pipelines/jacobi/pipeline.yaml -p size=128 -p tolerance=0.01 -i heat=heat.npy -o solution=u.npy
version: 1
name: jacobi
params: {size: 32, tolerance: 1e-3, most_passes: 10000}
inputs: [heat]
outputs: [solution, passes]

nodes:
  - {allocate: heat, shape: [size, size], dtype: float32, init: {random: uniform}}
  - {allocate: solution, like: heat}
  - {allocate: halfway, like: heat}
  - {allocate: passes, shape: [], dtype: int32}
  - {allocate: converged, shape: [], dtype: int32}

  - {copy: start_cold, fill: 0, to: solution}
  - {copy: clear_passes, fill: 0, to: passes}

  # A pass is two sweeps, there and back, so that nothing needs to be swapped or copied.
  - repeat: most_passes
    until: converged
    nodes:
      - kernel: sweep_there
        source: jacobi.cu
        threads: [size, size]
        args: [heat, solution, halfway, size, passes, converged]
      - kernel: sweep_back
        source: jacobi.cu
        threads: [size, size]
        args: [heat, halfway, solution, size, tolerance, converged]

expect:
  solution: {reference: "reference.py:solution", rtol: 1e-5, atol: 1e-6}
  passes: {reference: "reference.py:passes"}
