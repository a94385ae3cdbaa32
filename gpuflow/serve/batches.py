"""A model takes as long for one sample as for its full batch, so a server adds smaller batches."""

from __future__ import annotations

from gpuflow import ops
from gpuflow.errors import SpecError, notice
from gpuflow.pipeline import Pipeline
from gpuflow.runtime import tuned

#: An engine may hold the weights once for each size.
_MOST_MODEL_BYTES = 1 << 30


def with_small_batches(pipeline: Pipeline) -> Pipeline:
    """Not where the user has chosen the size, or has tuned or compiled for it."""
    program, size = pipeline.program, pipeline.spec.params.get("batch")
    models = [op.request for op in program.find(ops.Infer)]
    if (
        not (models and type(size) is int and size == program.rows > 1)
        or "batch" in pipeline.overrides
        or (program.buckets or program.written_state or program.mixes_samples)
        or any(it.options.get("compile") for it in models)
        or (pipeline.path and tuned.file_for(pipeline.path).exists())
        or sum(it.stat().st_size for it in program.files) > _MOST_MODEL_BYTES
    ):
        return pipeline
    try:
        return pipeline.with_params({"batch": sorted({1, max(size // 8, 1), size // 2, size})})
    except SpecError as error:
        notice(f"'{pipeline.name}' runs every batch at its full size of {size}, because {error.message}")
        return pipeline
