# Speech to text: a line for each $seconds s, as greedy `generate` gives it. On a GPU, the decoder's loop is one graph.
#
#   gpuflow run pipeline.yaml -i talks/ -o said.jsonl
version: 1
name: $name
params:
  language: $language # auto detects it in each window; or one of `languages`
  tokens: $tokens # the most in a window
  batch: $batch
  engine: auto # of the encoder: torch, onnxruntime or tensorrt
  compile: false # true uses Inductor for the encoder
  dtype: $dtype
  languages: $languages
  chosen: {expr: "(languages.index(language) - 1) // 2"}
  prompt: {expr: "$prompt"} # -1 stands for the language that is detected
  room: {expr: len(prompt) + tokens}
  end: $end
require: ["1 <= tokens <= $positions - len(prompt)"]
batch: true
inputs: [audio]
outputs: [text]

setup:
  - {allocate: never, dtype: int32, shape: [$never_count], init: $never}
  - {allocate: not_first, dtype: int32, shape: [$not_first_count], init: $not_first}
  - compute: tables
    do: |
      suppressed = any(arange($vocabulary)[:, None] == never, axis=1)
      suppressed_first = suppressed | any(arange($vocabulary)[:, None] == not_first, axis=1)
      hann = float32(0.5 - 0.5 * cos(2 * pi * arange($points) / $points))
      # Slaney's mel scale is linear up to 1 kHz, which is 15 mels. The filters reach 8 kHz.
      mels = arange($bands + 2)[:, None] / ($bands + 1) * (15 + 27 * log(8) / log(6.4))
      corners = where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
      low, peak, high = corners[:-2], corners[1:-1], corners[2:]
      hertz = arange($points // 2 + 1) * $rate / $points
      triangles = maximum(minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)), 0)
      filters = float32(triangles * 2 / (high - low)).T

nodes:
  - {allocate: samples, shape: [batch], dtype: int32}
  - allocate: audio
    shape: [batch, $seconds * $rate]
    dtype: float32
    sample_rate: $rate
    window: true
    count: samples
    init: {random: uniform, low: -0.1, high: 0.1}
  - {allocate: length, shape: [batch], dtype: int32}
  - {allocate: text, shape: [batch, tokens], dtype: int32, count: length, tokenizer: $model}

  - compute: spectrogram
    do: |
      assert isfinite(audio), "the sound has values that are not finite"
      padded = pad(audio, ((0, 0), ($points // 2, $points // 2)), 'reflect')
      spectra = rfft(padded[:, arange($frames)[:, None] * $hop + arange($points)] * hann)
      levels = log10(maximum((spectra.real ** 2 + spectra.imag ** 2) @ filters, 1e-10))
      features = (maximum(levels, levels.max(axis=(1, 2), keepdims=True) - 8) / 4 + 1).transpose(0, 2, 1)

  - infer: encoder
    model: $model
    engine: "{engine}"
    inputs: {input_features: features}
    outputs: {last_hidden_state: heard}
    options: {part: model.encoder, dtype: "{dtype}", compile: compile}

  - compute: start
    do: |
      past = zeros((batch, $layers, 2, $heads, room, $width), {dtype})
      cross = zeros((batch, $layers, 2, $heads, heard.shape[1], $width), {dtype})
      said = int32(concatenate([prompt + zeros((batch, 1), int32), end + zeros((batch, tokens), int32)], 1))
      token = int64(said[:, :1])
      step = zeros((), int32)
      done = samples == 0  # the padding of a short batch

  # The first token fills `cross` from the encoder's output, and tells the language.
  - infer: first
    model: $model
    inputs: &step
      {decoder_input_ids: token, encoder_outputs: heard, past_key_values: past, past_length: step, cross_key_values: cross}
    outputs: {logits: logits}
    writes: [past, cross]
    options: {dtype: "{dtype}"}
  - compute: detect
    do: said[:, 1] = where(prompt[1] < 0, $first_language + argmax(logits[:, 0, $first_language:$after_languages], 1), prompt[1])

  - repeat: room - 2
    until: all(done)
    settles: true
    nodes:
      - compute: feed
        do: |
          step += 1
          token[:, 0] = said[:, step]
      - {infer: decoder, model: $model, inputs: *step, outputs: {logits: logits}, writes: [past], options: {dtype: "{dtype}"}}
      - compute: choose
        do: |
          assert isfinite(logits[:, 0]) | done[:, None], "the result overflows {dtype}; run with -p dtype=float32"
          is_new = step + 1 >= len(prompt)
          banned = where(step + 1 == len(prompt), suppressed_first, suppressed)
          best = argmax(where(banned, -inf, logits[:, 0]), 1)
          said[:, step + 1] = where(is_new & ~done, best, said[:, step + 1])
          done |= is_new & (best == end)

  # The tokens past `end` are marks and times, and no text.
  - compute: result
    do: |
      text = minimum(said[:, len(prompt):], end)
      length = sum(said[:, len(prompt):] != end, axis=1)
