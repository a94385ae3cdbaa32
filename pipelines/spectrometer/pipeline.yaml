# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# A radio spectrometer: int8 samples -> polyphase filter -> FFT -> power, summed over a whole recording.
# The recording may have any length. Each piece comes with the frames before it, which the filter needs.
# The sum is state, kept from item to item.
# The filter is in CUDA, designed once in `setup`, and the rest is `compute`.
# On a GPU the FFT needs the extra `math`.
#
#   gpuflow run pipelines/spectrometer/pipeline.yaml
#   gpuflow run pipelines/spectrometer/pipeline.yaml -i samples=recording.raw -o power=power.npy
version: 1
name: spectrometer
params:
  points: 1024 # samples a frame, and the length of the FFT
  frames: 64 # frames an item
  taps: 4 # frames that the filter spans
  channels: {expr: "points // 2 + 1"}
  margin: {expr: "(taps - 1) * points"}
require: ["taps >= 1"]
inputs: [samples]
final: [power]

setup:
  - {allocate: weights, shape: [taps, points], dtype: float32}
  - kernel: design_filter
    source: spectrometer.cu
    threads: [weights.size]
    args: [weights, taps, points]

nodes:
  - {allocate: length, shape: [], dtype: int32}
  - allocate: samples
    shape: [margin + frames * points + margin]
    dtype: int8
    window: {margin: margin}
    count: length
    init: {random: uniform, low: -127, high: 128}
  - {allocate: power, shape: [channels], dtype: float64, init: 0} # a float32 would stop growing
  - {allocate: filtered, shape: [frames, points], dtype: float32}

  - kernel: polyphase
    source: spectrometer.cu
    threads: [points, frames]
    args: [samples, weights, filtered, taps, frames, points]

  - compute: accumulate
    do: |
      spectra = rfft(filtered)
      recorded = margin + arange(frames)[:, None] * points < length  # the last piece may have fewer frames
      power += sum(spectra.real ** 2 + spectra.imag ** 2, axis=0, where=recorded)

expect:
  power: {reference: "reference.py:power_after", rtol: 1e-4}
