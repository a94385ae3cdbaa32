# yaml-language-server: $schema=../../schemas/pipeline.schema.json
#
# A digitiser fills pinned memory with 16 channels, of which four matter. One batched copy gathers those
# onto the GPU, and a kernel lists the pulses in them. Their number varies, so `count` trims the output.
#
#   gpuflow run pipelines/gather/pipeline.yaml
#   gpuflow run pipelines/gather/pipeline.yaml -i frame=frames.npy -p threshold=4 -o pulses=pulses/
version: 1
name: gather
params: {samples: 16384, threshold: 3.0, most_pulses: 4096}
inputs: [frame]
outputs: [pulses]

nodes:
  - {allocate: frame, shape: [16, samples], dtype: float32, memory: pinned, init: {random: normal}}
  - {allocate: traces, shape: [4, samples], dtype: float32}
  - {allocate: found, shape: [], dtype: int32}
  - {allocate: pulses, shape: [most_pulses, 2], dtype: int32, count: found} # trace, time

  - copy: gather
    options: {src_access_order: stream, src_location_hint: host, dst_location_hint: device}
    items:
      - {from: "frame[2]", to: "traces[0]"}
      - {from: "frame[11]", to: "traces[1]"}
      - {from: "frame[6:8]", to: "traces[2:4]", options: {overlap_mode: prefer_overlap_with_compute}}

  - {copy: clear, fill: 0, to: found}
  - kernel: find_pulses
    source: pulses.cu
    threads: [samples, 4]
    block: [256, 1]
    args: [traces, samples, threshold, pulses, found, most_pulses]

expect:
  pulses: {reference: "reference.py:pulses", compare: "reference.py:same_rows"}
