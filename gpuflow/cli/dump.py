"""``gpuflow run --dump``: the same pipeline, with more outputs."""

from __future__ import annotations

import copy
from collections.abc import Mapping

from gpuflow.errors import SpecError, UsageError, suggest
from gpuflow.runtime.pipeline import Pipeline
from gpuflow.spec.cursor import Cursor, MarkedDict


def with_dumps(pipeline: Pipeline, dumps: Mapping[str, str], outputs: Mapping[str, str]) -> Pipeline:
    """A dumped buffer is saved as each item leaves it."""
    program = pipeline.program
    for name in dumps:
        if name not in program.endpoints:
            raise UsageError(f"the pipeline has no buffer '{name}' to dump{suggest(name, program.endpoints)}")
        if name in outputs:
            raise UsageError(f"--output and --dump both name '{name}'; give one of them")
        shape = program.endpoints[name].region.shape
        if program.batch and name not in program.final and shape[:1] != (program.batch,):
            raise UsageError(
                f"with 'batch', a dump is split into samples, so its leading axis must be {program.batch}, "
                f"but '{name}' has the shape {list(shape)}; dump a view of it that has such an axis"
            )
    added = [name for name in dumps if name not in (*program.outputs, *program.final)]
    if not added:
        return pipeline
    original = pipeline.document.value
    edited = copy.copy(original)
    edited["outputs"] = [*pipeline.spec.outputs, *added]
    if isinstance(original, MarkedDict):
        edited.marks = {"outputs": original.marks["nodes"]} | original.marks
        edited.key_marks = {"outputs": original.key_marks["nodes"]} | original.key_marks
    document = Cursor(edited, pipeline.document.file)
    try:
        return Pipeline.of_document(
            document, pipeline.path, pipeline.folder, pipeline.overrides, program.target
        )
    except SpecError as error:
        raise UsageError(error.message.replace("'outputs'", "--dump", 1)) from None
