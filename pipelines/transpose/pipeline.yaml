# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# Smooths and transposes a matrix that stays in host memory, tile by tile. Each tile goes up as one strided
# copy, with the halo of one element that the 3 x 3 mean needs, and comes back into its mirrored place.
# Tiles touch separate parts of the result, so their copies and kernels overlap.
#
#   gpuflow run pipelines/transpose/pipeline.yaml
#   gpuflow run pipelines/transpose/pipeline.yaml -p rows=8000 -p columns=6000 -p tile=2048
version: 1
name: transpose
params: {rows: 700, columns: 500, tile: 256}
inputs: [matrix]
outputs: [result]

nodes:
  # The outermost elements are only a halo, and have no result of their own.
  - allocate: matrix
    shape: [rows + 2, columns + 2]
    dtype: float32
    memory: pinned
    init: {random: uniform}
  - {allocate: result, shape: [columns, rows], dtype: float32, memory: pinned}

  - for:
      y: range(0, rows, tile)
      x: range(0, columns, tile)
      height: ["min(tile, rows - y)"] # the last tiles are smaller
      width: ["min(tile, columns - x)"]
    nodes:
      # pad_to starts each row on a 128-byte boundary. Copies see the plain shape; the kernel takes the stride.
      - {allocate: "tile_{y}_{x}", shape: [height + 2, width + 2], dtype: float32, pad_to: [1, 32]}
      - {allocate: "turned_{y}_{x}", shape: [width, height], dtype: float32, pad_to: [1, 32]}

      - copy: "upload_{y}_{x}"
        from: "matrix[y : y + height + 2, x : x + width + 2]"
        to: "tile_{y}_{x}"

      - kernel: "turn_{y}_{x}"
        source: transpose.cu
        function: smooth_and_transpose
        grid: ["ceil_div(width, 32)", "ceil_div(height, 32)"]
        block: [32, 8]
        args:
          - tile_{y}_{x}
          - tile_{y}_{x}.stride[0]
          - turned_{y}_{x}
          - turned_{y}_{x}.stride[0]
          - width
          - height

      - copy: "download_{y}_{x}"
        from: "turned_{y}_{x}"
        to: "result[x : x + width, y : y + height]"

expect:
  result: {reference: "reference.py:result", rtol: 1e-5, atol: 1e-6}
