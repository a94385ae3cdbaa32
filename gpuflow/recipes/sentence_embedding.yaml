# A vector for each text, as sentence-transformers gives it.
#
#   gpuflow run pipeline.yaml -i reviews.parquet:body --keep id -o vectors.parquet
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
outputs: [embedding]

nodes:
  - allocate: text
    shape: [batch, length]
    dtype: int64
    tokenizer: {file: $model, $tokenizer, pair: false}
    init: {text: A sentence to try it with.}
$companions$weights
  - infer: model
    model: $model
    engine: "{engine}"
    inputs: $inputs
    outputs: {last_hidden_state: hidden}
    options: {class: $class, dtype: "{dtype}", compile: compile}

  - compute: pool
    do: |
$steps
      assert isfinite(embedding), "the result overflows {dtype}; run with -p dtype=float32"
