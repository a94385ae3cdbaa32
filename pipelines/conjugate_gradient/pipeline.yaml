# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# The steady temperature of a heated plate with cold edges (Poisson's equation), by conjugate gradients.
# There is no CUDA in it. On a GPU the whole loop is one graph, with no trip to the host between passes.
#
#   gpuflow run pipelines/conjugate_gradient/pipeline.yaml
#   gpuflow run pipelines/conjugate_gradient/pipeline.yaml -p size=256 -i heat=heat.npy -o solution=u.npy
version: 1
name: conjugate_gradient
params: {size: 64, tolerance: 1e-4, most_passes: 2000}
inputs: [heat]
outputs: [solution, passes]

nodes:
  - {allocate: heat, shape: [size, size], dtype: float32, init: {random: uniform}}

  - compute: start
    do: |
      solution = zeros(heat.shape, float32)
      r = heat
      p = zeros((size + 2, size + 2), float32)  # its border stays zero
      p[1:-1, 1:-1] = r
      rr = sum(r * r)
      goal = tolerance ** 2 * rr

  # A plate with no heat takes no pass. Written with `not`, the test does not take NaN for success.
  - repeat: most_passes
    while: not rr <= goal
    index: passes
    exhausted: error
    nodes:
      - compute: step
        do: |
          q = 4 * p[1:-1, 1:-1] - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]
          alpha = rr / sum(p[1:-1, 1:-1] * q)
          solution += alpha * p[1:-1, 1:-1]
          r -= alpha * q
          left = sum(r * r)
          p[1:-1, 1:-1] = r + left / rr * p[1:-1, 1:-1]
          rr = left

expect:
  solution: {reference: "reference.py:solution", rtol: 1e-3, atol: 1e-3}
  passes: {reference: "reference.py:passes", rtol: 0.1}
