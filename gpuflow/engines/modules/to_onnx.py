"""``gpuflow.export_onnx``."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from gpuflow.engines import libraries
from gpuflow.engines.guards import broken_guard
from gpuflow.engines.modules.exporting import Bound
from gpuflow.engines.torch import converting
from gpuflow.engines.torch.preparing import Usage, prepare
from gpuflow.errors import SpecError, UsageError

#: The file is held to be right for batches up to this.
_MOST_BATCH = 4096


def export_onnx(module: Any, inputs: Mapping[str, Any], path: str | os.PathLike[str]) -> None:
    """Writes a module as ONNX, in evaluation mode and with the rewrites that ``infer`` makes.

    ``inputs`` has an example for each argument of ``forward``. Its first axis is a batch of two or more, and
    is free in the file. Outputs are named as for a ``.pt2``.
    """
    path, examples = Path(path), list(inputs.values()) if isinstance(inputs, Mapping) else []
    if not (examples and all(torch.is_tensor(it) and it.ndim and len(it) > 1 for it in examples)):
        raise UsageError("inputs maps the arguments of forward to tensors, each with a batch of two or more")
    if not path.parent.is_dir():
        raise UsageError(f"there is no folder {path.parent}")
    libraries.require("onnxscript", f"exporting {path.stem} to ONNX")
    shapes = [(None, *it.shape[1:]) for it in examples]
    with converting.attempting(f"{path.name} cannot be exported"), contextlib.ExitStack() as modes:
        for part in module.modules():
            modes.callback(setattr, part, "training", part.training)
        program = converting.export(Bound(path.name, module.eval(), list(inputs), None), examples, shapes)
        names = list(program.call_spec.out_spec.context)
        script = prepare(program, Usage(path.name, shapes, range(len(names))), "onnx")
        for batch in range(1, _MOST_BATCH + 1):
            if guard := broken_guard(script.guards, [(batch, *it.shape[1:]) for it in examples]):
                raise SpecError(f"the module takes another path for a batch of {batch} ({guard})")
        converting.write_onnx(script, dict(inputs), shapes, names, path)
