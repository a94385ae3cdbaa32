# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# Three results from one photo. The branches write different buffers, so they run side by side:
#
#   photo -+-> blur
#          +-> to_grey -+-> sobel
#                       +-> count_levels
#
#   gpuflow plan pipelines/image_filters/pipeline.yaml
#   gpuflow run pipelines/image_filters/pipeline.yaml -i photo=cat.jpg -o edges=edges.png -o blurred=soft.png
version: 1
name: image_filters
params: {height: 480, width: 640}
inputs: [photo]
outputs: [blurred, edges, histogram]

x-each-pixel: &each_pixel
  source: filters.cu
  threads: [width, height]

nodes:
  - allocate: photo
    shape: [height, width, 3]
    dtype: uint8
    fit: crop # photos of other sizes are scaled to cover this one, and centred
    init: {random: uniform}
  - {allocate: blurred, like: photo}
  - {allocate: grey, shape: [height, width], dtype: uint8}
  - {allocate: edges, like: grey}
  - {allocate: histogram, shape: [256], dtype: uint32}

  - {kernel: blur, <<: *each_pixel, args: [photo, blurred, width, height]}
  - {kernel: to_grey, <<: *each_pixel, args: [photo, grey, width, height]}
  - {kernel: sobel, <<: *each_pixel, args: [grey, edges, width, height]}

  - {copy: clear, fill: 0, to: histogram}
  - kernel: count_levels
    source: filters.cu
    grid: ["ceil_div(grey.size, 4096)"]
    args: [grey, histogram, grey.size]

expect:
  blurred: {reference: "reference.py:blurred"}
  edges: {reference: "reference.py:edges"}
  histogram: {reference: "reference.py:histogram"}
