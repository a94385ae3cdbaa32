# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# The smallest pipeline. Its buffers are mapped (zero-copy): the kernel reads and writes host memory,
# and nothing is copied to the GPU. That suits small data that is read once.
#
#   gpuflow run pipelines/vector_add/pipeline.yaml
#   gpuflow run pipelines/vector_add/pipeline.yaml -p n=1000 -i a=a.npy -i b=b.npy -o sum=sum.npy
version: 1
name: vector_add
params: {n: 65536}
inputs: [a, b]
outputs: [sum]

nodes:
  # An input's init is used when no -i gives it data.
  - {allocate: a, shape: [n], dtype: float32, memory: mapped, init: {random: normal, seed: 1}}
  - {allocate: b, like: a, memory: mapped, init: {random: normal, seed: 2}}
  - {allocate: sum, like: a, memory: mapped}

  - kernel: add
    source: add.cu
    threads: [n]
    args: [a, b, sum, n]

expect:
  sum: {reference: "reference.py:add"}
