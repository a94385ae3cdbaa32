# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# Sentence embeddings: three int64 inputs -> MiniLM from the Hugging Face hub -> mean pooling.
# The results have length 1, so the dot product of two is their similarity. The first run fetches 90 MB.
#
#   python pipelines/embeddings/tokenise.py sentences.txt tokens.npz
#   gpuflow run pipelines/embeddings/pipeline.yaml -o embeddings=embeddings.npy \
#       -i input_ids=tokens.npz -i attention_mask=tokens.npz -i token_type_ids=tokens.npz
version: 1
name: embeddings
params:
  batch: 8
  length: 64 # tokens a sentence; give tokenise.py the same
  engine: auto
  model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
batch: true
inputs: [input_ids, attention_mask, token_type_ids]
outputs: [embeddings]

nodes:
  - {allocate: input_ids, shape: [batch, length], dtype: int64, init: {random: uniform, low: 1000, high: 5000}}
  - {allocate: attention_mask, like: input_ids, init: 1}
  - {allocate: token_type_ids, like: input_ids, init: 0}

  - infer: encode
    model: "{model}"
    engine: "{engine}"
    inputs: {input_ids: input_ids, attention_mask: attention_mask, token_type_ids: token_type_ids}
    outputs: {last_hidden_state: hidden}

  # The padding of a short batch has no tokens, and stays zero.
  - compute: mean_pool
    do: |
      total = sum(hidden, 1, where=attention_mask[..., None] != 0)
      embeddings = total / maximum(sqrt(sum(total ** 2, 1, keepdims=True)), 1e-30)

expect:
  embeddings: {reference: "reference.py:embedding", atol: 2e-3}
