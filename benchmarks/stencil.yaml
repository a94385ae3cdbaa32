version: 1
params: {tile: 1024}
inputs: [scan]
outputs: [smooth]
nodes:
  - {allocate: scan, shape: [tile + 2, tile + 2], dtype: uint16, window: {margin: [1, 1]}}
  - {allocate: smooth, shape: [tile, tile], dtype: uint16, join: scan}
  - compute: mean
    do: smooth = (int32(scan[1:-1, 1:-1]) + scan[:-2, 1:-1] + scan[2:, 1:-1] + scan[1:-1, :-2] + scan[1:-1, 2:]) // 5
