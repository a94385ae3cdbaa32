# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# English speech -> wav2vec2 -> letters, with | between words. A file of any length gives a line for each piece.
# The model hears a piece with the sound around it, but with no padding, which would change what it hears.
#
#   python pipelines/speech/export.py      # once: fetches 380 MB, writes wav2vec2.pt2 and letters.txt
#   gpuflow run pipelines/speech/pipeline.yaml -i audio=recordings/ -o tokens=heard.jsonl
version: 1
name: speech
params:
  seconds: 20 # of a piece
  margin: 32000 # samples on both sides; a multiple of the model's step of 320
  model: wav2vec2.pt2
  letters: letters.txt
  source: facebook/wav2vec2-base-960h # of the model, for `expect`
inputs: [audio]
outputs: [tokens]

nodes:
  - allocate: audio
    shape: [margin + 16000 * seconds + margin]
    dtype: float32
    sample_rate: 16000
    window: {margin: margin}
    count: samples
    position: start
    init: {random: uniform, low: -1, high: 1}
  - {allocate: samples, shape: [], dtype: int32}
  - {allocate: start, shape: [], dtype: int64}
  - {allocate: tokens, shape: [50 * seconds], dtype: int32, count: length, names: "{letters}"}
  - {allocate: length, shape: [], dtype: int32}

  - compute: normalise
    do: |
      outside = margin if start == 0 else 0  # the first margin lies before the file
      heard = int32(maximum(samples - outside, 720))  # the model needs 45 ms
      sound = audio[minimum(arange(audio.size) + outside, audio.size - 1)][:heard]
      wave = (sound - mean(sound)) / sqrt(var(sound) + 1e-7)  # both take only the real samples

  - infer: wav2vec2
    model: "{model}"
    inputs: ["wave[None, :heard]"]
    outputs: [logits]

  # A frame adds a token if it is the piece's own, and neither blank (0) nor a repeat.
  # Frames past the end are zero, so blank.
  - compute: decode
    do: |
      best = argmax(logits, 1)
      frame = arange(best.size) - (margin - outside) // 320
      new = (best != 0) & (frame >= 0) & (frame < 50 * seconds)
      new[1:] &= best[1:] != best[:-1]
      at, found = find(new, tokens.size)
      tokens = best[at][:found]

expect:
  tokens: {reference: "reference.py:tokens"}
