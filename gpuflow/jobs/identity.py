"""What makes two runs the same job: all that decides their results, but for the content of their inputs."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from gpuflow import cache, ops
from gpuflow.data.sinks.protocol import Destination
from gpuflow.data.sources.inputs import Inputs
from gpuflow.engines.python.imports import programs_modules, python_files
from gpuflow.errors import abridged
from gpuflow.nodes.sizing import batch_params
from gpuflow.ports import describe_port
from gpuflow.runtime.definition import Definition

#: As a journal holds it, in JSON.
Identity: TypeAlias = dict[str, Any]
_NOT_RESULTS = ("name", "description", "params", "expect", "require")


def of_pipeline(pipeline: Definition) -> Identity:
    """It reads every file that the pipeline uses."""
    program, document = pipeline.program, pipeline.document.value
    used = [it for it in program.files if it not in program.reference_files]
    calls = program.functions()
    files: dict[str, list[str]] = {}
    for path in dict.fromkeys([*used, *sorted(python_files(used, calls)), *programs_modules(calls)]):
        files.setdefault(path.name, []).append(cache.remembered_digest(path))
    # A file may have been edited since the pipeline was loaded from it.
    loaded = [op.module.source.text for op in program.find_with_setup(ops.Launch) if op.runs_user_code]
    own = {key: it for key, it in document.items() if key not in _NOT_RESULTS and not key.startswith("x-")}
    # A derived param may follow from the GPU, and differs only if its expression or another param does.
    derived = {name: it for name, it in document.get("params", {}).items() if isinstance(it, dict)}
    params = {
        **program.params,
        **program.bucket_values,
        **{name: it for name, it in derived.items() if name not in pipeline.overrides},
    }
    ports = {
        name: describe_port(program.endpoints[name].port) for name in (*program.inputs, *program.outputs)
    }
    found = {
        "pipeline": cache.digest(json.dumps(_undescribed(own), default=str), sorted(set(loaded))),
        "params": params,
        "files": files,
        "ports": {name: it for name, it in ports.items() if name not in pipeline.dumps},
    }
    identity: Identity = json.loads(json.dumps(found, default=str))
    return identity


def of_places(inputs: Inputs, every: int, places: Sequence[Destination], home: Path) -> Identity:
    """Each source is also placed from ``home``, so that it can be moved along with its results."""
    sources = {}
    for name, each in inputs.opened.items():
        root, pattern, key = each.selection.root, each.selection.pattern, each.selection.key
        rest = pattern + (f":{key}" if key else "") + " with its subfolders" * each.selection.recursive
        real = os.path.realpath(root)
        sources[name] = (
            [os.path.join(it, rest) for it in (real, os.path.relpath(real, home))] if root else ["stdin"]
        )
    outputs = {it.key: it.port.name for it in places}
    return {"sources": sources, "every": every, "outputs": outputs, "keep": ",".join(inputs.keep)}


def differences(old: Identity, new: Identity, pipeline: Definition) -> Iterator[str]:
    """The most telling first."""
    program = pipeline.program
    free = () if program.mixes_samples else batch_params(program, pipeline.document.value)
    for name, now in new["params"].items():
        was = old["params"].get(name, now)
        if name not in free and was != now and repr(was) != repr(now):  # NaN is not equal to itself
            yield f"the param '{name}' was {json.dumps(was)}, and is {json.dumps(now)}"
    if files := [
        it for it in {**old["files"], **new["files"]} if old["files"].get(it) != new["files"].get(it)
    ]:
        yield f"the pipeline's files differ: {abridged(files, 8)}"
    elif old["pipeline"] != new["pipeline"] or old["params"].keys() != new["params"].keys():
        yield "the pipeline is another, or has been edited"
    for name, now in new["ports"].items():
        if (was := old["ports"].get(name, now)) != now:
            yield f"'{name}' was {was}, and is {now}"
    for name in {**old["sources"], **new["sources"]}:
        was, now = (it["sources"].get(name, ["its 'init'"]) for it in (old, new))
        if set(was).isdisjoint(now):
            yield f"'{name}' came from {was[0]}, and now comes from {now[0]}"
    if old["every"] != new["every"]:
        yield f"--every was {old['every']}, and is {new['every']}"
    if old.get("keep", "") != new["keep"]:
        yield f"--keep was {old.get('keep') or 'not given'}, and is {new['keep'] or 'not given'}"
    if old["outputs"] != new["outputs"]:
        yield f"they are of the output {', '.join(old['outputs'].values())}"


def _undescribed(part: Any) -> Any:
    if isinstance(part, dict):
        return {str(key): _undescribed(it) for key, it in part.items() if key != "description"}
    return list(map(_undescribed, part)) if isinstance(part, list | tuple) else part
