"""Each mistake is reported at its own line and column. In the cases, ^ marks that place."""

import re

import pytest

import gpuflow
from tests.support import KERNELS, ROOT, write

HEAD = f"""\
version: 1
params: {{n: 8, mode: fast}}
x-mix: &mix {{source: "{KERNELS}", function: mix, threads: [n]}}
nodes:
  - {{allocate: x, shape: [n], dtype: uint32, init: 1}}
  - {{allocate: y, like: x}}
"""
CODE = "code: '__global__ void k(%s) {}', threads: [1]"
ADD = ROOT / "pipelines/vector_add/pipeline.yaml"
CASES = {
    "- {allocate: z, ^shpae: [1], dtype: bool}": "unknown key 'shpae'; did you mean 'shape'",
    "- ^{alocate: z}": "did you mean 'allocate'",
    "- ^{allocate: z, copy: c}": "has allocate and copy",
    "- {allocate: z, like: x, ^like: y}": "'like' is given twice",
    "- {allocate: z, shape: [1], dtype: ^float}": "unknown dtype 'float'; did you mean 'float32'",
    "- {allocate: z, like: x, memory: ^pined}": "did you mean 'pinned'",
    "- {allocate: z, like: ^xx}": "unknown buffer 'xx'; did you mean 'x'",
    "- {allocate: z, like: x, shape: [2, ^nn]}": "unknown name 'nn'; did you mean 'n'",
    "- {allocate: z, like: x, shape: [^n / 3]}": "whole number",
    "- {allocate: z, like: x, shape: [^-1]}": "0 or more",
    "- {allocate: z, like: x, shape: [x.shape^[0]]}": r'in quotes: "x.shape\[0\]"',
    "- ^{allocate: z, shape: [1]}": "needs a dtype",
    "- {allocate: ^n, like: x}": "'n' is taken",
    "- {allocate: ^x, like: x}": "'x' is taken by the node at .*:5:5",
    "- {allocate: ^{n}, like: x}": "needs quotes",
    "- {allocate: z, like: x, init: ^-1}": "uint32 cannot hold",
    "- {allocate: z, like: x, init: ^[1, 2]}": "a list of 2 here.*a list of 8",
    "- {allocate: z, like: x, init: [1, 2, 3, ^-4, 5, 6, 7, 8]}": "uint32 cannot hold",
    "- {allocate: z, like: x, init: {file: ^none.npy}}": "no file .*none.npy",
    "- {allocate: z, like: x, init: {random: uniform, ^sed: 1}}": "did you mean 'seed'",
    "- {allocate: z, like: x, init: {random: ^gauss}}": "choose from uniform, normal",
    "- {allocate: z, view: ^'x[::2]'}": "not contiguous",
    "- {allocate: z, view: ^'x[1:3]', dtype: uint64}": "misaligned",
    "- {allocate: z, view: x, shape: ^[3]}": "a view keeps its bytes",
    "- {allocate: z, view: x, ^init: 0}": "a view has no 'init'",
    "- {allocate: z, like: x, count: ^y}": "an int32 scalar is needed",
    "- {allocate: z, like: x, fit: ^crop}": "'fit' is for inputs",
    "- {allocate: z, like: x, when: ^mode}": "text, not true or false",
    "- {allocate: z, like: x, when: n < 2}\n  - {copy: c, from: x, to: ^z}": "its 'when' is false",
    "- {copy: c, from: ^'x[4:9]', to: y}": r"x\[4:9\] is out of bounds",
    "- {copy: c, from: 'x[:4]', to: ^y}": r"uint32\[4\] and 'y' is uint32\[8\]",
    "- {copy: c, from: 'x[:4]', to: ^'x[3:7]'}": "overlaps",
    "- {copy: c, items: [{from: x, to: y}, {from: x, to: ^y}]}": "overlaps",
    "- {copy: c, from: x, to: y, options: {overlap_mode: ^always}}": "unknown overlap_mode",
    "- ^{copy: c, from: y, to: x}": "'c' reads 'y', but nothing has written it",
    "- {copy: c, fill: 0, to: 'y[::2]'}\n  - ^{copy: d, from: 'y[1]', to: 'x[0]'}": "nothing has written",
    "- {copy: c, fill: ^0.5, to: y}": "cannot hold",
    "- {copy: c, fill: 0, to: y, after: [^d]}": "needs an earlier node",
    "- {kernel: k, <<: *mix, args: ^[x, x, y]}": "takes 6 arguments, but 'args' has 3",
    "- {kernel: k, <<: *mix, args: [x, ^n, y, 0, n, 0]}": "is a pointer, so it takes a buffer",
    "- {kernel: k, <<: *mix, args: [x, x, y, 0, ^x, 0]}": "a number or a scalar buffer, not the buffer 'x'",
    "- {kernel: k, <<: *mix, args: [x, x, y, 0, ^2.5, 0]}": "argument 5 of 'mix'.*2.5",
    "- {kernel: k, <<: *mix, args: [x, x, y, 0, ^2**40, 0]}": "argument 5",
    "- {kernel: k, <<: *mix, args: [x, ^'x[::2]', y, 0, n, 0]}": "not contiguous",
    "- ^{kernel: k, <<: *mix, args: [y, x, x, 0, n, 0]}": "'k' reads 'y', but nothing",
    "- {kernel: k, <<: *mix, function: ^mixx, args: []}": "mix",
    "- {kernel: k, <<: *mix, block: ^[64, 32]}": "2048 threads, but sm_.* allows 1024",
    "- {kernel: k, <<: *mix, threads: ^[1, 2**20], block: [1]}": "along y",
    "- {kernel: k, <<: *mix, shared: ^2**20}": "shared memory",
    "- {kernel: k, source: ^absent.cu, threads: [1]}": "no file",
    f"- {{kernel: k, {CODE % 'float* p'}, args: [^x]}}": "needs float32, but 'x' is uint32",
    f"- {{kernel: k, {CODE % 'uint4* p'}, args: [^'x[1:5]']}}": "misaligned.*multiple of 16",
    f"- {{kernel: k, {CODE % 'float2 p'}, args: [^[1]]}}": "list its 2 members",
    f"- {{kernel: k, {CODE % 'float2 p'}, args: [^{{x: 1, y: 2}}]}}": "a list of its members in order",
    "- {kernel: k, <<: *mix, args: [{^textur: x}]}": "did you mean 'texture'",
    "- {kernel: k, <<: *mix, args: [^{n}]}": "needs quotes",
    "- {kernel: k, <<: *mix, symbols: {c: ^2.5}}": "filled from a buffer",
    "- {kernel: k, <<: *mix, defines: {N: ^1@4}}": "inner quotes: \"'1@4'\"",
    "- {allocate: k, shape: [], dtype: int32}\n  - {allocate: z, like: x, init: 0, count: k}\noutputs: [^z]":
        "'z' is cut to its count 'k', but nothing",
    f"- {{kernel: k, {CODE % 'float* p'}, args: [^0]}}": "takes a buffer or null",
    "- {kernel: k, code: 'struct P { char a; float b[2]; }; __global__ void k(P p) {}', grid: 1, "
    "args: [[1, ^[2]]]}":
        "a member of argument 1.*list its 2 members",
    "- {kernel: k, code: 'struct B { int a : 3; }; __global__ void k(B b) {}', grid: 1, args: [^[1]]}":
        "members cannot be listed",
    f"- {{allocate: h, like: x, memory: host}}\n  - {{kernel: k, {CODE % 'void* p'}, args: [^h]}}":
        "'h' is pageable",
    "- ^{kernel: k, code: '__constant__ int c; __global__ void k(unsigned* p) { *p = c; }', "
    "grid: 1, args: [y]}":
        "__constant__ c, which has no value",
    "- kernel: k\n    grid: 1\n    code: |\n      __global__ void k() {\n        int a = ^b;\n      }":
        '"b" is undefined',
    "- {for: {i: range(2)}, nodes: [{allocate: ^z, like: x}]}": "put the loop variable in it",
    "- {for: {i: ^n}, nodes: []}": r"range\(...\) or a list",
    "- {for: {i: range(2)}, when: ^i > 0, nodes: []}": "put it on the nodes inside",
    "- {allocate: z, like: x, init: ^data.npy}": r"\{file: PATH\}",
    "- {allocate: z, like: x, when: ^n > 1 && n < 9}": "write and, or, not",
    "- {repeat: 2, until: ^x, nodes: []}": "one value is needed",
    "- {if: ^x > 1, nodes: []}": "one value is needed, not bool.8.; reduce it",
    "- {if: 'x[0]', nodes: [{copy: c, fill: 0, to: y}]}\noutputs: [^y]": "only some paths through the 'if'",
    "- {if: 'x[0]', nodes: [{copy: c, fill: 0, to: y}], else: [{copy: d, fill: 0, to: 'y[1:]'}]}\n"
    "  - ^{copy: e, from: y, to: x}": "only some paths",
    "- {repeat: 2, while: 'x[0]', nodes: [{copy: c, fill: 0, to: y}]}\noutputs: [^y]": "may run no pass",
    "- {copy: c, fill: 0, to: y, when: ^'x[0] > 1'}": "put the node under '- if: x.0. > 1'",
    "- ^{else: []}": "a key of the 'if' above it",
    "- {repeat: 2, swap: [[x, ^'y[1:]']], nodes: []}": "whole buffers",
    "- {allocate: z, shape: [3], dtype: bool}\n  - {repeat: 2, swap: [^[x, z]], nodes: []}": "alike",
    "- ^{repeat: 2, swap: [[x, y]], nodes: []}": "'swap' hands on 'y', but nothing has written it",
    "- {repeat: 2, ^exhausted: ok, nodes: []}": "needs 'while' or 'until'",
    "- {repeat: 2, index: ^n, nodes: []}": "taken",
    "- {compute: c, do: f = float32(2)}\n  - {kernel: k, <<: *mix, args: [x, x, y, ^f, n, 0]}": "astype",
    "- {use: u, pipeline: ^pipeline.yaml}": "cannot use itself: pipeline.yaml uses pipeline.yaml",
    "- {use: u, pipeline: ^absent.yaml}": "there is no file",
    f"- {{use: u, pipeline: {ADD}, params: {{^m: 1}}}}": "has no param 'm'",
    f"- {{use: u, pipeline: {ADD}, inputs: {{^z: x}}}}": "has no input 'z'; it has a, b",
    f"- {{use: u, pipeline: {ADD}, inputs: [^x]}}": "'x' is uint32.8., but the input 'a' is float32",
    "- {call: c, function: ^'absent.py:f'}": "absent.py",
    "\noutputs: [x, ^y]": "'outputs' needs 'y', but nothing has written it",
    "\nfinal: [^y]": "'final' lists state",
    "- {allocate: k, shape: [], dtype: int32}\n  - {allocate: z, like: x, init: 0, count: k}\nfinal: [^z]":
        "its count needs an 'init' too",
    "\ninputs: [^w]": "unknown buffer 'w'",
    "\nrequire: [^n % 3 == 0]": "requires n % 3 == 0, but n = 8",
    "\n^output: [x]": "did you mean 'outputs'",
    "\nexpect: {^y: {file: a.npy}}": "not in 'outputs' or 'final'",
    "- {copy: c, fill: 0, to: x}\noutputs: [x]\nbatch: ^true": r"use 'batch: \{count: BUF\}'",
    "- allocate: z\n    like:^\xa0x": "no-break space",
    "- allocate: z\n^\tlike: x": "indent with spaces",
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_a_mistake_is_located_and_explained(tmp_path, case):
    text = HEAD + "  " + case
    before = text[: text.index("^")]
    path = write(tmp_path, text.replace("^", ""))
    with pytest.raises(gpuflow.SpecError) as caught:
        gpuflow.load(path)
    place = f"{path}:{before.count(chr(10)) + 1}:{len(before) - before.rfind(chr(10))}"
    assert re.search(CASES[case], caught.value.message)
    assert str(caught.value.location) == place and caught.value.exit_status == 2


def test_a_pipeline_from_python_is_located_by_its_path():
    with pytest.raises(gpuflow.SpecError, match=r"^<pipeline>\.nodes\[0\]\.shape\[1\]: unknown name"):
        gpuflow.load({"version": 1, "nodes": [{"allocate": "x", "shape": (1, "m"), "dtype": "bool"}]})


@pytest.mark.parametrize(
    ("params", "message"),
    [({"m": 1}, "no param 'm'"), ({"n": "many"}, "takes a number"), ({"n": [1]}, "takes")],
)
def test_wrong_params_are_refused(tmp_path, params, message):
    with pytest.raises(gpuflow.UsageError, match=message):
        gpuflow.load(write(tmp_path, HEAD), params)


def test_a_later_version_is_refused_before_its_keys_are(tmp_path):
    with pytest.raises(gpuflow.SpecError, match="reads version 1"):
        gpuflow.load(write(tmp_path, "version: 2\nstages: []"))


@pytest.mark.parametrize(
    "node",
    [
        "{allocate: z, init: {file: sample.npy}}",
        "{allocate: z, like: x, names: labels.txt}",
        "{infer: z, model: model.onnx, inputs: [x], outputs: [y]}",
    ],
)
def test_a_missing_file_points_to_the_export_script_beside_it(tmp_path, node):
    (tmp_path / "export.py").touch()
    with pytest.raises(gpuflow.SpecError, match=r"run that first: python .*export\.py"):
        gpuflow.load(write(tmp_path, f"{HEAD}  - {node}"))
