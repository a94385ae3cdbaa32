# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# A radio spectrometer: int8 samples -> polyphase filter -> FFT -> power, summed over a whole recording.
# Two buffers are state, kept from item to item: the last frames, which the filter still needs, and the sum.
# On a GPU the FFT needs CuPy.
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

nodes:
  - {allocate: samples, shape: [frames, points], dtype: int8, init: {random: uniform, low: -127, high: 128}}
  - {allocate: history, shape: [taps - 1, points], dtype: int8, init: 0}
  - {allocate: power, shape: [channels], dtype: float64, init: 0}
  - {allocate: weights, shape: [taps, points], dtype: float32}
  - {allocate: filtered, shape: [frames, points], dtype: float32}
  - {allocate: spectra, shape: [frames, channels], dtype: complex64}

  - kernel: design_filter
    source: spectrometer.cu
    threads: [weights.size]
    args: [weights, taps, points]

  - kernel: polyphase
    source: spectrometer.cu
    threads: [points, frames]
    args: [history, samples, weights, filtered, taps, frames, points]
  - {copy: remember, from: "samples[frames - (taps - 1) :]", to: history}

  - call: fft
    function: "fft.py:fft"
    arrays: cupy
    args: [filtered, spectra]
    writes: [spectra]
    capture: true # the same GPU work each time, so it joins the CUDA graph

  - kernel: accumulate
    source: spectrometer.cu
    threads: [channels]
    args: [spectra, power, frames, channels]

expect:
  power: {reference: "reference.py:power_after", rtol: 1e-4}
