# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# Groups points into k clusters. It starts from random points that lie far apart (k-means++), and then moves
# each centre to the mean of its points until none changes sides. On a GPU all of that is one graph.
#
#   gpuflow run pipelines/k_means/pipeline.yaml
#   gpuflow run pipelines/k_means/pipeline.yaml -p most=100000 -p dims=3 -i points.npy -o labels=labels.npy
version: 1
name: k_means
params:
  most: 2000 # points; there may be fewer
  dims: 2
  k: 8
  most_passes: 1000
  draw: 0 # another number gives another start
seed: draw
inputs: [points]
outputs: [centres, labels]

nodes:
  - {allocate: n, shape: [], dtype: int32}
  - {allocate: points, shape: [most, dims], dtype: float32, count: n, init: {random: normal}}
  - {allocate: labels, shape: [most], dtype: int32, count: n}

  - compute: start
    do: |
      assert n >= k, "there are fewer points than clusters"
      assert isfinite(points), "a point is not finite"
      centres = zeros((k, dims), float32)
      gap = ones_like(points[:, 0])  # from the nearest centre, squared

  - repeat: k
    index: chosen
    nodes:
      - compute: choose
        do: |
          centres[chosen] = points[sample(log(gap + 1e-30))]
          to_this = sum((points - centres[chosen]) ** 2, axis=1)
          gap = minimum(gap, to_this) if chosen else to_this

  - compute: unlabel
    do: labels = -1

  - repeat: most_passes
    until: not changed
    exhausted: error
    nodes:
      - compute: move
        do: |
          nearest = argmin(sum((points[:, None] - centres) ** 2, axis=2), axis=1)
          changed = any(nearest != labels)
          labels = nearest
          sums = zeros((k, dims), float32)
          add.at(sums, labels, points)
          sizes = bincount(labels, minlength=k)[:, None]
          centres = where(sizes > 0, sums / sizes, centres)

# The clusters depend on the start, so the check is that no further pass would change them.
expect:
  centres: {reference: "reference.py:given", compare: "reference.py:centres_rest"}
  labels: {reference: "reference.py:given", compare: "reference.py:labels_rest"}
