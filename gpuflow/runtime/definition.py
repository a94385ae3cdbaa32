"""A pipeline that has been read and checked, and the machines that are built from it."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from gpuflow import ops, tracing
from gpuflow.backends.protocol import Machine
from gpuflow.data import arrays
from gpuflow.driver.device import why_no_gpu
from gpuflow.errors import UsageError
from gpuflow.nodes.lower import lower
from gpuflow.nodes.scope import Tuning
from gpuflow.plan.model import Plan
from gpuflow.plan.options import Options
from gpuflow.plan.planner import make_plan
from gpuflow.runtime import machines, tuned
from gpuflow.spec import document, validation
from gpuflow.spec.cursor import Cursor

if TYPE_CHECKING:
    import networkx as nx


class Definition:
    def __init__(
        self,
        source: str | os.PathLike[str] | Mapping[str, Any],
        params: Mapping[str, Any] | None = None,
        target: ops.Target | None = None,
    ) -> None:
        #: The YAML file, if there is one.
        self.path: Path | None = None
        if not isinstance(params, Mapping | None):
            raise UsageError(f"params is a mapping of names to values, not {type(params).__name__}")
        with tracing.span("read"):
            if isinstance(source, Mapping):
                self.document = Cursor(validation.from_python(source), "<pipeline>")
            elif isinstance(source, str | os.PathLike):
                self.document = document.read(Path(source))
                self.path = Path(os.path.abspath(source))
            else:
                raise UsageError(f"a pipeline is a path or a mapping, not {type(source).__name__}")
        self._check(self.path.parent if self.path else Path.cwd(), params or {}, target)

    @classmethod
    def of_document(
        cls, read: Cursor, path: Path | None, folder: Path, params: Mapping[str, Any], target: ops.Target
    ) -> Self:
        """A pipeline that another process has read, with its locations."""
        pipeline = cls.__new__(cls)
        pipeline.document, pipeline.path = read, path
        pipeline._check(folder, params, target)
        return pipeline

    def _check(self, folder: Path, params: Mapping[str, Any], target: ops.Target | None) -> None:
        with tracing.span("validate"):
            self.spec = validation.validate(self.document)
        self.folder = folder
        #: The params that the caller set.
        self.overrides: dict[str, Any] = validation.from_python(params)
        self.program = self.lower(target or machines.target_of(None))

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
        with tracing.span("compile kernels"):
            return lower(self.spec, self.document, self.folder, self.overrides, target, tuning or {}, arrays)

    def plan(self, options: Options | None = None) -> Plan:
        ordinal = None if why_no_gpu() else 0
        program, options = tuned.apply(self.path, self.program, options or Options(), ordinal, self.lower)
        return make_plan(program, options if ordinal is None else machines.for_driver(options))

    def machine(
        self,
        backend: str,
        options: Options,
        ordinal: int = 0,
        most_in_flight: int | None = None,
        shuffle: int | None = None,
    ) -> Machine:
        """With the tuned settings, if there are any. The caller closes it."""
        if backend == "cpu":
            return machines.cpu_machine(
                *tuned.apply(self.path, self.program, options, None, self.lower), shuffle
            )
        target = machines.target_of(ordinal)
        program = self.program if target == self.program.target else self.lower(target)
        return machines.cuda_machine(
            *tuned.apply(self.path, program, options, ordinal, self.lower), ordinal, most_in_flight
        )
