# A vector for each photo: the model's pooled output.
#
#   gpuflow run pipeline.yaml -i photos/ -o vectors.npy
version: 1
name: $name
params:
  batch: $batch
  engine: auto # or torch, onnxruntime, tensorrt
  compile: false # true uses Inductor; `gpuflow tune` tells whether that is quicker
  dtype: float16 # or bfloat16, float32
batch: true
inputs: [image]
outputs: [embedding]

nodes:
  - allocate: image
    shape: [batch, $height, $width, 3]
    dtype: uint8
    fit: $fit
    init: {random: uniform}

  - compute: prepare
    do: |
      normalised = ($picture / 255 - $mean) / $deviation
      pixels = normalised.astype({dtype}).transpose(0, 3, 1, 2)

  - infer: model
    model: $model
    engine: "{engine}"
    inputs: {pixel_values: pixels}
    outputs: {$pooled: pooled}
    options: {dtype: "{dtype}", compile: compile}

  - compute: finish
    do: |
      assert isfinite(pooled), "the result overflows {dtype}; run with -p dtype=float32"
      embedding = float32(pooled).reshape(batch, -1)
