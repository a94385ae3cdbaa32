"""What a server chooses by itself: the sizes of batches, and the number of its processes."""

from __future__ import annotations

from collections.abc import Sequence

from gpuflow import ops
from gpuflow.driver import device
from gpuflow.errors import SpecError, notice
from gpuflow.pipeline import Pipeline
from gpuflow.ports import is_fitted
from gpuflow.runtime import tuned
from gpuflow.threads import cores

#: An engine may hold the weights once for each size.
_MOST_MODEL_BYTES = 1 << 30
#: A larger model is slower than one Python process is at feeding it pictures.
_QUICK_MODEL_BYTES = 128 << 20
_CORES_AN_EXECUTOR, _MOST_EXECUTORS, _FREE_BYTES_AN_EXECUTOR = 5, 3, 6 << 30
_CORES_A_WORKER, _MOST_WORKERS = 1.75, 9


def with_small_batches(pipeline: Pipeline) -> Pipeline:
    """A model takes as long for one sample as for a full batch. A size that the user has chosen stays."""
    program, size = pipeline.program, pipeline.spec.params.get("batch")
    models = [op.request for op in program.find(ops.Infer)]
    if (
        not (models and type(size) is int and size == program.rows > 1)
        or "batch" in pipeline.overrides
        or (program.buckets or program.written_state or program.mixes_samples)
        or any(it.options.get("compile") for it in models)
        or (pipeline.path and tuned.file_for(pipeline.path).exists())
        or _bytes_of(program) > _MOST_MODEL_BYTES
    ):
        return pipeline
    try:
        return pipeline.with_params({"batch": sorted({1, *(max(size >> it, 1) for it in range(4))})})
    except SpecError as error:
        notice(f"'{pipeline.name}' runs every batch at its full size of {size}, because {error.message}")
        return pipeline


def usual_executors(programs: Sequence[ops.Program], ordinal: int | None) -> int:
    """``ordinal`` is the GPU, or None for the CPU back end."""
    takes_pictures = any(is_fitted(port) for it in programs for port in it.input_ports.values())
    if (
        ordinal is None
        or not takes_pictures
        or any(it.written_state or it.functions() or len(it.buckets) > 1 for it in programs)
        or sum(map(_bytes_of, programs)) > _QUICK_MODEL_BYTES
    ):
        return 1
    room = device.context(ordinal).free_bytes() // _FREE_BYTES_AN_EXECUTOR
    return max(1, min(cores() // _CORES_AN_EXECUTOR, room, _MOST_EXECUTORS))


def usual_workers(programs: Sequence[ops.Program], ordinal: int | None, executors: int) -> int:
    if ordinal is None or any(it.written_state for it in programs):
        return executors
    most = min(int(cores() / _CORES_A_WORKER), _MOST_WORKERS)
    return executors * max(1, min(most // executors, 4))


def _bytes_of(program: ops.Program) -> int:
    return sum(it.stat().st_size for it in program.files)
