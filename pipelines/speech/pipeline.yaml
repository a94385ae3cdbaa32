# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# English speech -> wav2vec2 -> letters, with | between words. The model sees each file at its own length:
# padding would change what it hears. A file must last at least 45 ms.
#
#   python pipelines/speech/export.py      # once: fetches 380 MB, writes wav2vec2.pt2 and letters.txt
#   gpuflow run pipelines/speech/pipeline.yaml -i audio=recordings/ -o tokens=heard.jsonl
version: 1
name: speech
params:
  seconds: 20 # the longest file
  model: wav2vec2.pt2
  letters: letters.txt
  source: facebook/wav2vec2-base-960h # of the model, for `expect`
inputs: [audio]
outputs: [tokens]

nodes:
  - allocate: audio
    shape: [16000 * seconds]
    dtype: float32
    sample_rate: 16000
    count: samples
    init: {random: uniform, low: -1, high: 1}
  - {allocate: samples, shape: [], dtype: int32}
  - {allocate: tokens, shape: [50 * seconds], dtype: int32, count: length, names: "{letters}"}
  - {allocate: length, shape: [], dtype: int32}

  - compute: normalise
    do: |
      wave = (audio - mean(audio)) / sqrt(var(audio) + 1e-7)  # both take only the real samples

  - infer: wav2vec2
    model: "{model}"
    inputs: ["wave[None, :samples]"]
    outputs: [logits]

  # A frame adds a token if it is neither blank (0) nor a repeat. Frames past the end are zero, so blank.
  - compute: decode
    do: |
      best = argmax(logits, 1)
      new = best != 0
      new[1:] &= best[1:] != best[:-1]
      at, found = find(new, tokens.size)
      tokens = best[at][:found]

expect:
  tokens: {reference: "reference.py:tokens"}
