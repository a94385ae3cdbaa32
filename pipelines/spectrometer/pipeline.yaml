# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# A radio spectrometer: int8 samples -> polyphase filter -> FFT -> power, summed over a whole recording.
# Two buffers are state, kept from item to item: the last frames, which the filter still needs, and the sum.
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
require: ["taps >= 1", "frames >= taps - 1"]
inputs: [samples]
final: [power]

setup:
  - {allocate: weights, shape: [taps, points], dtype: float32}
  - kernel: design_filter
    source: spectrometer.cu
    threads: [weights.size]
    args: [weights, taps, points]

nodes:
  - {allocate: samples, shape: [frames, points], dtype: int8, init: {random: uniform, low: -127, high: 128}}
  - {allocate: history, shape: [taps - 1, points], dtype: int8, init: 0}
  - {allocate: power, shape: [channels], dtype: float64, init: 0} # a float32 would stop growing
  - {allocate: filtered, shape: [frames, points], dtype: float32}

  - kernel: polyphase
    source: spectrometer.cu
    threads: [points, frames]
    args: [history, samples, weights, filtered, taps, frames, points]
  - {copy: remember, from: "samples[frames - (taps - 1) :]", to: history}

  - compute: accumulate
    do: |
      spectra = rfft(filtered)
      power += sum(spectra.real ** 2 + spectra.imag ** 2, axis=0)

expect:
  power: {reference: "reference.py:power_after", rtol: 1e-4}
