# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# Sentence embeddings with no PyTorch: text -> tokens -> MiniLM as ONNX, from the hub -> mean pooling.
# The results have length 1, so the dot product of two is their similarity. The first run fetches 90 MB.
#
#   gpuflow run pipelines/embeddings/pipeline.yaml -i sentences.txt -o embeddings.npy
version: 1
name: embeddings
params:
  length: {buckets: [32, 64, 256]} # in tokens: each text runs at the first that holds it, or is cut
  batch: {expr: 1024 // length}
  engine: auto
  model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
  vocabulary: hf://Xenova/all-MiniLM-L6-v2/tokenizer.json
batch: true
inputs: [text]
outputs: [embeddings]

nodes:
  - allocate: text
    shape: [batch, length]
    dtype: int64
    tokenizer: {file: "{vocabulary}", mask: mask, types: types, truncate: true}
    init: {text: A cat sleeps on the sofa.}
  - {allocate: mask, like: text}
  - {allocate: types, like: text}

  - infer: encode
    model: "{model}"
    engine: "{engine}"
    inputs: {input_ids: text, attention_mask: mask, token_type_ids: types}
    outputs: {last_hidden_state: hidden}

  # The padding of a short batch has no tokens, and stays zero.
  - compute: mean_pool
    do: |
      total = sum(hidden, 1, where=mask[..., None] != 0)
      embeddings = total / maximum(sqrt(sum(total ** 2, 1, keepdims=True)), 1e-30)

expect:
  embeddings: {reference: "reference.py:embedding", atol: 2e-3}
