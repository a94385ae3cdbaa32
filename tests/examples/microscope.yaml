# Each page of a stack loses its hot pixels and its background. Otsu's level then parts the cells from the rest.
version: 1
inputs: [page]
outputs: [level, brightness]
final: [projection]
nodes:
  - {allocate: page, shape: [96, 128], dtype: uint16}
  - {allocate: projection, shape: [96, 128], dtype: float32, init: -.inf}
  - compute: measure
    do: |
      clean = float32(ndimage.median_filter(page, 3))
      flat = clean - ndimage.gaussian_filter(clean, 10)
      counts, edges = histogram(flat, 256)
      middles = float64(edges[1:] + edges[:-1]) / 2
      below, mass = cumsum(counts)[:-1], cumsum(counts * middles)
      above = flat.size - below
      level = middles[argmax(below * above * (mass[:-1] / below - (mass[-1] - mass[:-1]) / above) ** 2)]
      brightness = percentile(flat[flat > level], [50, 95])
      projection = maximum(projection, flat)
