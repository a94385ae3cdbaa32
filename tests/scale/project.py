"""A pipeline whose files lie in several folders. It gives ``y = 5 * x + 100 + 7``."""

from pathlib import Path

import numpy as np

from tests.failures.support import GATE

PIPELINE = """\
version: 1
params: {folder: none}
inputs: [x]
outputs: [y]
nodes:
  - {allocate: x, shape: [8], dtype: uint32}
  - {allocate: y, like: x}
  - {allocate: bias, like: x, init: {file: ../data/bias.npy}}
  - {kernel: scale, source: ../kernels/scale.cu, include: [../include], grid: [1], block: [8],
     args: [x, bias, y]}
  - {call: finish, function: "steps.py:finish", args: [x, y, folder], writes: [y]}
"""
STEPS = """\
import os
import gate
from constants.offsets import OFFSET

def finish(x, y, folder):
    gate.hold(x, 100 * 8, folder)
    if x[0] == 1_000_001:
        raise ValueError("unlucky")
    if x[0] == 1_000_002:
        os._exit(1)
    y += OFFSET
"""
KERNEL = """\
#include <gain.h>
__global__ void scale(const unsigned* x, const unsigned* bias, unsigned* y) {
    y[threadIdx.x] = GAIN * x[threadIdx.x] + bias[threadIdx.x];
}
"""
TEXTS = {
    "main/pipeline.yaml": PIPELINE,
    "main/steps.py": STEPS,
    "main/gate.py": GATE,
    "main/constants/__init__.py": "SEVEN = 7",
    "main/constants/offsets.py": "from . import SEVEN as OFFSET",
    "kernels/scale.cu": KERNEL,
    "include/gain.h": '#include "../shared/five.h"\n#define GAIN FIVE\n',
    "shared/five.h": "#define FIVE 5\n",
}
USED = [*TEXTS, "data/bias.npy"]


def make():
    for name, text in (TEXTS | {"main/unused.py": "", "data/unused.txt": ""}).items():
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_text(text)
    np.save("project/data/bias.npy", np.full(8, 100, np.uint32))
    return Path("project/main/pipeline.yaml")


def expected(x):
    return 5 * x + 107
