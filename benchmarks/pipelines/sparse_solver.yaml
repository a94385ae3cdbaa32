# Solves A x = b by conjugate gradients. A is symmetric and positive definite, in SciPy's CSR form.
version: 1
params: {rows: 4, entries: 4, tolerance: 1e-6, most_passes: 5000}
inputs: [data, indices, indptr, b]
outputs: [x, passes]
nodes:
  - {allocate: data, shape: [entries], dtype: float64}
  - {allocate: indices, shape: [entries], dtype: int32}
  - {allocate: indptr, shape: [rows + 1], dtype: int32}
  - {allocate: b, shape: [rows], dtype: float64}
  - compute: start
    do: |
      assert diff(indptr) > 0, "a row is empty"
      x, r, p = zeros_like(b), b.copy(), b.copy()
      rr = r @ r
      goal = tolerance ** 2 * rr
  - repeat: most_passes
    while: not rr <= goal
    index: passes
    exhausted: error
    nodes:
      - compute: step
        do: |
          q = add.reduceat(data * p[indices], indptr[:-1])
          alpha = rr / (p @ q)
          x += alpha * p
          r -= alpha * q
          left = r @ r
          p = r + left / rr * p
          rr = left
