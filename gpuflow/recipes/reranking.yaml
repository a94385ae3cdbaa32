# How well the second text of a pair answers the first: the model's logit.
#
#   gpuflow run pipeline.yaml -i pairs.parquet:question,passage --keep id -o scores.parquet
version: 1
name: $name
params:
  length: {buckets: $lengths} # in tokens; a longer pair is cut
  batch: $batch
$prompt  engine: auto # or torch, onnxruntime, tensorrt
  compile: false # true uses Inductor; `gpuflow tune` tells whether that is quicker
  dtype: float16 # or bfloat16, float32
batch: true
inputs: [text]
outputs: [score]

nodes:
  - allocate: text
    shape: [batch, length]
    dtype: int64
    tokenizer: {file: $model, $tokenizer, pair: true}
    init: {text: A sentence to try it with.}
$companions
  - infer: model
    model: $model
    engine: "{engine}"
    inputs: $inputs
    outputs: {logits: logits}
    options: {dtype: "{dtype}", compile: compile}

  - compute: finish
    do: |
      assert isfinite(logits), "the result overflows {dtype}; run with -p dtype=float32"
      score = float32(logits[:, 0])
