# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# A receiver for FM radio, in mono: I/Q samples -> channel filter -> demodulation -> audio filter -> 48 kHz.
# The recording may have any length. Each piece comes with a margin, in which the filters settle.
#
#   gpuflow run pipelines/fm_receiver/pipeline.yaml
#   gpuflow run pipelines/fm_receiver/pipeline.yaml -p rate=960000 -i station.cf32 -o sound.wav
version: 1
name: fm_receiver
params:
  rate: 240000 # of the recording, which is tuned to the station
  tau: 75e-6 # de-emphasis, in seconds; 50e-6 in Europe
  frames: 4800 # of sound, a piece
  step: {expr: rate // 48000}
  margin: {expr: 128 * step}
require: ["rate % 48000 == 0", "rate >= 240000"]
inputs: [radio]
outputs: [sound]

setup:
  - compute: design # low-pass filters, as windowed sincs
    do: |
      times = (arange(32 * step + 1) - 16 * step) / rate
      channel = sinc(2 * 100e3 * times) * hamming(times.size)
      channel /= sum(channel)
      audio = sinc(2 * 15e3 * times) * hamming(times.size)
      audio /= sum(audio)

nodes:
  - allocate: radio
    shape: [margin + frames * step + margin]
    dtype: complex64
    window: {margin: margin}
    init: {random: uniform}
  - {allocate: sound, shape: [frames], dtype: float32, sample_rate: 48000, join: radio}

  - compute: receive
    do: |
      station = convolve(radio, channel, 'same')
      turn = angle(station[1:] * conj(station[:-1]))
      swing = convolve(turn * rate / (2 * pi * 75e3), audio, 'same')  # 1 at full deviation
      decay = exp(-1 / (48000 * tau))
      sound = signal.lfilter([1 - decay], [1, -decay], swing[::step])[128 : 128 + frames]

expect:
  sound: {reference: "reference.py:sound", atol: 1e-5}
