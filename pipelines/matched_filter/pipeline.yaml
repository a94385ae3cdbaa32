# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# A radar's matched filter, with no CUDA in it: FFT -> multiply -> inverse FFT -> power -> threshold.
# The result has a row for each echo of the chirp: its pulse, and its delay in samples.
# On a GPU the FFTs need the extra `math`.
#
#   gpuflow run pipelines/matched_filter/pipeline.yaml
#   gpuflow run pipelines/matched_filter/pipeline.yaml -i received=recording.npy -o echoes=echoes.jsonl
version: 1
name: matched_filter
params:
  pulses: 16
  samples: 1024 # a pulse
  length: 64 # of the chirp
  factor: 6 # an echo has this many times its pulse's mean power
  most: 256 # more echoes fail the item
inputs: [received]
outputs: [echoes]

nodes:
  - {allocate: received, shape: [pulses, samples], dtype: complex64, init: {random: normal}}

  - compute: design
    do: |
      chirp = complex64(exp(1j * pi / length * arange(length) ** 2))
      response = conj(fft(chirp, n=samples))

  - compute: correlate
    do: |
      match = ifft(fft(received) * response)
      power = match.real ** 2 + match.imag ** 2

  - compute: detect
    do: |
      strong = power > factor * power.mean(axis=1, keepdims=True)
      at, found = find(strong.reshape(-1), most)
      echoes = stack([at // samples, at % samples], axis=1)[:found]

expect:
  echoes: {reference: "reference.py:echoes"}
