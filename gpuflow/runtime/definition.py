"""A pipeline that has been read and checked, and the machines that are built from it."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from gpuflow import ops, tracing
from gpuflow.backends.binding import Shared
from gpuflow.backends.protocol import Machine
from gpuflow.compute.values import leaves
from gpuflow.data import arrays
from gpuflow.data.decoding import Decoder
from gpuflow.driver.device import why_no_gpu
from gpuflow.engines import hub
from gpuflow.engines.modules.source import CONFIG
from gpuflow.errors import SpecError, UsageError, suggest
from gpuflow.nodes.lower import lower
from gpuflow.nodes.scope import Tuning
from gpuflow.plan.model import Plan
from gpuflow.plan.options import Options
from gpuflow.plan.planner import make_plan
from gpuflow.recipes.writing import file_of, is_model
from gpuflow.runtime import machines, tuned
from gpuflow.runtime.lanes import spread
from gpuflow.runtime.lanes.local import LocalLanes
from gpuflow.runtime.lanes.protocol import Lanes
from gpuflow.spec import document, validation
from gpuflow.spec.cursor import Cursor

if TYPE_CHECKING:
    import networkx as nx


def read(source: str | os.PathLike[str] | Mapping[str, Any]) -> tuple[Cursor, Path | None]:
    """The pipeline as it is written, and its file."""
    if isinstance(source, Mapping):
        return Cursor(validation.from_python(source), "<pipeline>"), None
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"a pipeline is a path or a mapping, not {type(source).__name__}")
    path, shown = Path(source), None
    if is_model(name := os.fspath(source), Path()):
        path, shown = file_of(name, Path()), name
    elif path.name in (CONFIG, "model.safetensors") and is_model(os.fspath(path.parent), Path()):
        raise UsageError(f"{path} is a part of a model; name its folder, {path.parent}")
    elif name.startswith(hub.SITE):
        raise UsageError(f"write {name} as {hub.PREFIX}{name.removeprefix(hub.SITE)}")
    return document.read(path, shown), Path(os.path.abspath(path))


class Definition:
    def __init__(
        self,
        source: str | os.PathLike[str] | Mapping[str, Any],
        params: Mapping[str, Any] | None = None,
        target: ops.Target | None = None,
    ) -> None:
        #: The YAML file, if there is one.
        self.path: Path | None
        #: Buffers that are outputs only to be looked at.
        self.dumps: tuple[str, ...] = ()
        if not isinstance(params, Mapping | None):
            raise UsageError(f"params is a mapping of names to values, not {type(params).__name__}")
        self._commits: hub.Commits = {}
        with tracing.span("read"), hub.pinning(self._commits):
            self.document, self.path = read(source)
        self._check(self.path.parent if self.path else Path.cwd(), params or {}, target)
        self._refuse_ambiguous_paths()

    @classmethod
    def of_document(
        cls,
        cursor: Cursor,
        path: Path | None,
        folder: Path,
        params: Mapping[str, Any],
        target: ops.Target,
        dumps: Sequence[str],
    ) -> Self:
        """A pipeline that another process has read, with its locations."""
        pipeline = cls.__new__(cls)
        pipeline.document, pipeline.path, pipeline.dumps = cursor, path, tuple(dumps)
        pipeline._commits = {}
        pipeline._check(folder, params, target)
        return pipeline

    def _check(self, folder: Path, params: Mapping[str, Any], target: ops.Target | None) -> None:
        with tracing.span("validate"):
            self.spec = validation.validate(self.document)
        self.folder = folder
        #: The params that the caller set.
        self.overrides: dict[str, Any] = validation.from_python(params)
        self.program = self.lower(target or machines.target_of(None))

    def _refuse_ambiguous_paths(self) -> None:
        """A path in a param counts from the pipeline's folder, though it was typed in another."""
        launches = self.program.find_with_setup(ops.Launch)
        used = {*self.program.files, *(it for op in launches for it in op.module.source.include)}
        for name in self.overrides:
            texts = (it for it in leaves(self.params[name]) if isinstance(it, str) and it)
            for text in (part for it in texts for part in (it, it.partition(":")[0])):
                there = Path(os.path.abspath(self.folder / text))
                if there in used and os.path.exists(text) and not there.samefile(text):
                    raise UsageError(
                        f"the param '{name}' is {text}, which is {os.path.abspath(text)} from here, but "
                        f"{there} from the pipeline's folder; give the one that is meant in full"
                    )

    def with_params(self, params: Mapping[str, Any]) -> Self:
        """The same pipeline, with these set too."""
        changed = copy.copy(self)
        vars(changed).pop("graph", None)
        changed._check(self.folder, {**self.overrides, **params}, self.program.target)
        return changed

    def with_dumps(self, names: Collection[str]) -> Self:
        """The same pipeline, with these buffers as outputs too. Each is saved as an item leaves it."""
        program = self.program
        for name in names:
            if name not in program.endpoints:
                raise UsageError(
                    f"the pipeline has no buffer '{name}' to dump{suggest(name, program.endpoints)}"
                )
            shape = program.endpoints[name].region.shape
            if program.batch and name not in program.final and shape[:1] != (program.batch,):
                raise UsageError(
                    f"with 'batch', a dump is split into samples, so its leading axis must be "
                    f"{program.batch}, but '{name}' has the shape {list(shape)}; dump a view of it that "
                    "has such an axis"
                )
        if not (added := [name for name in names if name not in (*program.outputs, *program.final)]):
            return self
        try:
            return self.of_document(
                self.document, self.path, self.folder, self.overrides, program.target, added
            )
        except SpecError as error:
            raise UsageError(error.message.replace("'outputs'", "--dump", 1)) from None

    @property
    def name(self) -> str:
        return self.program.name

    @property
    def params(self) -> Mapping[str, Any]:
        return self.program.params

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.program.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return self.program.outputs

    @functools.cached_property
    def graph(self) -> nx.DiGraph[str]:
        """Keyed by node name. Nodes have ``kind`` and ``location``, and edges have ``reasons``."""
        from gpuflow.plan.dag import graph_of

        return graph_of(self.program)

    def lower(self, target: ops.Target, tuning: Mapping[str, Tuning] | None = None) -> ops.Program:
        with tracing.span("compile kernels"), hub.pinning(self._commits):
            return lower(
                self.spec,
                self.document,
                self.folder,
                self.overrides,
                target,
                tuning or {},
                arrays,
                self.dumps,
            )

    def plan(self, options: Options | None = None) -> Plan:
        """Every bucket is planned and checked for races. This is the last one's plan."""
        ordinal = None if why_no_gpu() else 0
        program, options = tuned.apply(self.path, self.program, options or Options(), ordinal, self.lower)
        options = options if ordinal is None else machines.for_driver(options)
        return [make_plan(it, options) for it in program.each_bucket][-1]

    def lanes(
        self,
        backend: str,
        options: Options,
        decoder: Decoder,
        ordinals: Sequence[int] = (0,),
        most_in_flight: int | None = None,
        shuffle: int | None = None,
    ) -> Lanes:
        """With the tuned settings, if there are any. The caller closes them, and they the decoder."""
        runs = [self._as_run(options, None if backend == "cpu" else it) for it in ordinals]

        def build(at: int, program: ops.Program, shared: Shared | None = None) -> Machine:
            if backend == "cpu":
                return machines.cpu_machine(program, runs[at][1], shuffle, shared=shared)
            return machines.cuda_machine(program, runs[at][1], ordinals[at], most_in_flight, shared=shared)

        if not self.program.buckets:
            return LocalLanes(spread.on_all(lambda at: build(at, runs[at][0]), len(runs)), decoder)
        from gpuflow.runtime.lanes.buckets.building import bucket_lanes

        return bucket_lanes([program for program, _ in runs], build, decoder)

    def _as_run(self, options: Options, ordinal: int | None) -> tuple[ops.Program, Options]:
        target = self.program.target if ordinal is None else machines.target_of(ordinal)
        program = self.program if target == self.program.target else self.lower(target)
        return tuned.apply(self.path, program, options, ordinal, self.lower)
