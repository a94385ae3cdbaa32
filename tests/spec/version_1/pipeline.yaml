version: 1
params: {n: 8, gain: 3, half: {expr: "n // 2"}}
require: ["n % 2 == 0"]
inputs: [x]
outputs: [y]
final: [total]
x-row: &row {shape: [n], dtype: int32}
nodes:
  - {allocate: x, <<: *row, init: [1, 2, 3, 4, 5, 6, 7, 8]}
  - {allocate: y, <<: *row, memory: mapped}
  - {allocate: total, like: x, init: 100}
  - {allocate: turned, like: x}
  - for: {i: range(2)}
    nodes:
      - {copy: "half_{i}", from: "x[i*half : (i+1)*half]", to: "turned[i::2]"}
  - {copy: skipped, fill: 0, to: turned, when: "gain < 0"}
  - repeat: 2
    nodes:
      - kernel: scale
        threads: [n]
        args: [turned, y, total, n]
        defines: {GAIN: gain, UNROLL: 1}
        tune: {block: [[64], [128]], defines: {UNROLL: [1, 2]}}
        code: |
          __global__ void scale(const int* x, int* y, int* total, int n) {
              int i = blockIdx.x * blockDim.x + threadIdx.x;
              if (i < n) total[i] += y[i] = GAIN * x[i];
          }
