"""Hands a script to PyTorch's compiler, or to its exporter for ONNX."""

from __future__ import annotations

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from gpuflow.engines.torch.script import Script
from gpuflow.errors import GpuflowError, SpecError

#: Protocol buffers end at 2 GiB.
_ONE_FILE_BYTES = 1900 << 20
#: By what PyTorch's error says.
_CAUSES = {
    "Constraints violated": "it needs a fixed size for an axis that varies; bind the whole buffer, padded",
    "data-dependent": "it takes a Python branch by a tensor's values; use torch.where or torch.cond",
}


@contextlib.contextmanager
def attempting(what: str, remedy: str = "") -> Iterator[None]:
    """PyTorch's tools warn of their own insides, and their errors run to pages."""
    logs = [
        logging.getLogger(name) for name in ("torch", "torch.onnx", "torch.export", "onnxscript", "onnx_ir")
    ]
    levels = [it.level for it in logs]
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            for log in logs:
                log.setLevel(logging.CRITICAL)
            yield
    except (GpuflowError, MemoryError):
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ and type(cause).__module__.startswith("torch.onnx"):
            cause = cause.__cause__
        reason = next(filter(None, map(str.strip, str(cause).splitlines())), "").rstrip(".")
        known = (it for sign, it in _CAUSES.items() if sign in str(cause))
        message = next(known, f"{type(cause).__name__}: {reason[:400]}{f'; {remedy}' * bool(remedy)}")
        raise SpecError(f"{what}: {message}") from error
    finally:
        for log, level in zip(logs, levels, strict=True):
            log.setLevel(level)


def export(
    module: Any, examples: Sequence[Any], shapes: Sequence[Sequence[int | None]], may_fix: bool = False
) -> Any:
    """Of a module whose ``forward`` takes a list of tensors. With ``may_fix``, it may fix an open axis."""
    kind = torch.export.Dim.AUTO if may_fix else torch.export.Dim.DYNAMIC
    varying = [{axis: kind for axis, size in enumerate(shape) if size is None} for shape in shapes]
    return torch.export.export(module, (list(examples),), dynamic_shapes=(varying,) if any(varying) else None)


class _Scripted(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, script: Script, device: Any) -> None:
        super().__init__()
        self._run, self._device = script.function(), device
        for number, tensor in enumerate(script.constants):
            is_expanded = 0 in tensor.stride()
            self.register_buffer(
                f"constant_{number}", tensor.to(device).contiguous() if is_expanded else tensor.to(device)
            )

    def forward(self, inputs: list[Any]) -> tuple[Any, ...]:
        return tuple(self._run(list(self._buffers.values()), self._device, *inputs))


def compile_package(
    script: Script, examples: Sequence[Any], shapes: Sequence[Sequence[int | None]], device: Any, path: Path
) -> None:
    program = export(_Scripted(script, device), [it.to(device) for it in examples], shapes)
    torch._inductor.aoti_compile_and_package(program, package_path=str(path))


def write_onnx(
    script: Script,
    examples: dict[str, Any],
    shapes: Sequence[Sequence[int | None]],
    outputs: Sequence[str],
    path: Path,
) -> None:
    program = export(_Scripted(script, torch.device("cpu")), list(examples.values()), shapes)
    axes = [
        {at: f"length_{at}" if at else "batch" for at, size in enumerate(it) if size is None} for it in shapes
    ]
    converted = torch.onnx.export(
        program,
        input_names=list(examples),
        output_names=list(outputs),
        dynamic_shapes=(axes,) if any(axes) else None,
        verbose=False,
    )
    # They hold stack traces, with this machine's paths.
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()
    with tempfile.TemporaryDirectory(dir=path.parent) as unfinished:
        converted.save(Path(unfinished, path.name), external_data=script.nbytes > _ONE_FILE_BYTES)
        for file in sorted(Path(unfinished).iterdir(), reverse=True):  # the weights first
            file.replace(path.with_name(file.name))
