# A photo's likeliest classes, as transformers' `pipeline` gives them.
#
#   gpuflow run pipeline.yaml -i photos/ -o found.jsonl
version: 1
name: $name
params:
  batch: $batch
  engine: auto # or torch, onnxruntime, tensorrt
  compile: false # true uses Inductor; `gpuflow tune` tells whether that is quicker
  dtype: float16 # or bfloat16, float32
batch: true
inputs: [image]
outputs: [labels, scores]

nodes:
  - allocate: image
    shape: [batch, $height, $width, 3]
    dtype: uint8
    fit: $fit
    init: {random: uniform}
  - {allocate: labels, shape: [batch, $best], dtype: int32, names: $names}

  - compute: prepare
    do: |
      normalised = ($picture / 255 - $mean) / $deviation
      pixels = normalised.astype({dtype}).transpose(0, 3, 1, 2)

  - infer: model
    model: $model
    engine: "{engine}"
    inputs: {pixel_values: pixels}
    outputs: {logits: logits}
    options: {dtype: "{dtype}", compile: compile}

  - compute: choose
    do: |
      assert isfinite(logits), "the result overflows {dtype}; run with -p dtype=float32"
      scores, labels = topk($scores, $best)
