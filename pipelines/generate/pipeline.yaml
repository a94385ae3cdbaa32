# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# A prompt -> distilgpt2 -> a next token, over and over. On a GPU the whole loop is one graph, and
# the cache of keys and values is updated in place. The prompt goes through the same loop, a token a pass.
#
#   python pipelines/generate/export.py      # once: fetches 350 MB, writes step.pt2
#   gpuflow run pipelines/generate/pipeline.yaml -i prompts.txt --keep text -o continued.jsonl
#   gpuflow run pipelines/generate/pipeline.yaml -p temperature=0.8 -i prompts.txt -o drawn.jsonl
version: 1
name: generate
params:
  longest: 64 # tokens in a prompt
  new: 64 # tokens to add, unless the text ends sooner
  end: 50256 # the token that ends it
  temperature: 0.0 # 0 takes the likeliest token; above it, tokens are drawn
  top_k: 50 # from so many of the likeliest
  draw: 0 # another number gives other draws
  room: {expr: longest + new}
  vocabulary: hf://distilbert/distilgpt2/tokenizer.json
seed: draw
inputs: [prompt]
outputs: [continuation]

nodes:
  - {allocate: length, shape: [], dtype: int32}
  - {allocate: prompt, shape: [longest], dtype: int32, count: length, tokenizer: "{vocabulary}", init: {text: The meaning of life is}}
  - {allocate: count, shape: [], dtype: int32}
  - {allocate: continuation, shape: [new], dtype: int32, count: count, tokenizer: "{vocabulary}"}
  - compute: start
    do: |
      text = pad(prompt, (0, new))
      token = text[0] if length else end  # which also begins a text
      given = maximum(length, 1)
      past = zeros((6, 2, 12, room, 64), float32)

  - repeat: room - 1
    index: step
    until: step >= given and (token == end or step - given + 1 == new)
    nodes:
      - {infer: gpt2, model: step.pt2, inputs: [token, step, past], outputs: [logits], writes: [past]}
      - compute: next
        do: |
          token = text[step + 1] if step + 1 < given else int32(sample(logits, temperature, top_k))
          text[step + 1] = token

  - compute: result
    do: continuation = text[given + arange(new)][:step - given + 1]

expect:
  continuation: {reference: "reference.py:given", compare: "reference.py:is_possible"}
