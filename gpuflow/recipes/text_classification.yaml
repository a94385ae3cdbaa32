# The likeliest classes of a text or a pair, as transformers' `pipeline` gives them.
#
#   gpuflow run pipeline.yaml -i reviews.csv:body --keep id -o found.csv
version: 1
name: $name
params:
  length: {buckets: $lengths} # in tokens; a longer text is cut
  batch: $batch
$prompt  engine: auto # or torch, onnxruntime, tensorrt
  compile: false # true uses Inductor; `gpuflow tune` tells whether that is quicker
  dtype: float16 # or bfloat16, float32
batch: true
inputs: [text]
outputs: [labels, scores]

nodes:
  - allocate: text
    shape: [batch, length]
    dtype: int64
    tokenizer: {file: $model, $tokenizer}
    init: {text: A sentence to try it with.}
$companions  - {allocate: labels, shape: [batch, $best], dtype: int32, names: $names}

  - infer: model
    model: $model
    engine: "{engine}"
    inputs: $inputs
    outputs: {logits: logits}
    options: {dtype: "{dtype}", compile: compile}

  - compute: choose
    do: |
      assert isfinite(logits), "the result overflows {dtype}; run with -p dtype=float32"
      scores, labels = topk($scores, $best)
