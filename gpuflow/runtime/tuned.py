"""Settings that ``gpuflow tune`` found: kept beside the pipeline, and applied to later runs."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

import pydantic

from gpuflow import cache, ops
from gpuflow.driver import device
from gpuflow.engines import registry
from gpuflow.errors import GpuflowError, SpecError, notice
from gpuflow.nodes.scope import Tuning
from gpuflow.plan.options import Options
from gpuflow.spec import document

VERSION = 1


class _Model(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, strict=True)


class KernelSettings(_Model):
    block: tuple[int, ...] | None = None
    defines: dict[str, str] = {}


class ModelSettings(_Model):
    engine: str
    compile: bool = False


class Settings(_Model):
    """What differs from the pipeline as written, and from the default schedule."""

    kernels: dict[str, KernelSettings] = {}
    models: dict[str, ModelSettings] = {}
    streams: int | None = None
    in_flight: int | None = None
    graph: bool = True
    disable: tuple[str, ...] = ()

    def tuning(self) -> dict[str, Tuning]:
        kernels = {name: Tuning(own.block, tuple(own.defines.items())) for name, own in self.kernels.items()}
        return kernels | {
            name: Tuning(engine=it.engine, compile=it.compile) for name, it in self.models.items()
        }

    def under(self, given: Options) -> Options:
        """Whatever ``given`` sets wins."""
        if given.serial:
            return given
        return replace(
            given,
            streams=given.streams or self.streams,
            preferred_in_flight=self.in_flight,
            graph=given.graph and self.graph,
            disable=given.disable | frozenset(self.disable),
        )


class TunedFile(_Model):
    """The content of a ``.tuned.json`` file."""

    version: Literal[1] = 1
    device: str
    digest: str
    settings: Settings


def file_for(path: Path) -> Path:
    return path.with_suffix(".tuned.json")


def device_name(ordinal: int | None) -> str:
    if ordinal is None:
        return "cpu"
    gpu = device.device(ordinal)
    return f"{gpu.name} ({gpu.arch}, {gpu.sm_count} SMs)"


def digest(path: Path, program: ops.Program) -> str:
    """Of the spec, the params, and every source, header and model. Moving the folder does not change it."""
    spec = json.dumps(document.read(path).value, default=str)
    return cache.digest(
        spec, dict(program.params_as_set), program.target, *map(cache.remembered_digest, program.files)
    )


def apply(
    path: Path | None,
    program: ops.Program,
    options: Options,
    ordinal: int | None,
    lower: Callable[[ops.Target, Mapping[str, Tuning]], ops.Program],
) -> tuple[ops.Program, Options]:
    """``path`` is the pipeline's file; ``ordinal`` is the GPU, or None for the CPU back end."""
    if path is None or options.serial or not (file := file_for(path)).exists():
        return program, options
    try:
        settings = _read(file, path, program, ordinal)
        tuned_options = settings.under(options)
        tuned_program = lower(program.target, settings.tuning()) if settings.tuning() else program
    except (GpuflowError, OSError) as error:
        reason = error.message if isinstance(error, GpuflowError) else f"it cannot be checked ({error})"
        notice(f"ignoring {file.name}: {reason}; run gpuflow tune again, or delete it")
        return program, options
    if settings != Settings():
        notice(f"using the settings in {file.name}")
    return tuned_program, tuned_options


def _read(file: Path, path: Path, program: ops.Program, ordinal: int | None) -> Settings:
    try:
        record = TunedFile.model_validate_json(file.read_bytes())
    except pydantic.ValidationError as error:
        if any(problem["loc"] == ("version",) for problem in error.errors()):
            raise SpecError(f"it is not in version {VERSION} of the format") from None
        raise SpecError(f"it is damaged ({error.errors()[0]['msg']})") from None
    if record.device != (here := device_name(ordinal)):
        raise SpecError(f"it was made for {record.device!r}, and this is {here!r}")
    if record.digest != digest(path, program):
        raise SpecError("the pipeline, its params or one of its files has changed since")
    launches = {op.name: op for op in program.find(ops.Launch)}
    for name, own in record.settings.kernels.items():
        if name not in launches or not _is_candidate(own, launches[name]):
            raise SpecError(f"its settings for {name!r} are not among the pipeline's 'tune' candidates")
    requests = {op.node or op.name: op.request for op in program.find(ops.Infer)}
    for name, chosen in record.settings.models.items():
        if name not in requests or chosen.engine not in registry.installed_for(requests[name], ordinal):
            raise SpecError(f"it gives {name!r} the engine {chosen.engine!r}, which cannot run it here")
    return record.settings


def _is_candidate(settings: KernelSettings, op: ops.Launch) -> bool:
    return (settings.block is None or settings.block in op.block_candidates) and all(
        value in op.define_candidates.get(name, ()) for name, value in settings.defines.items()
    )
