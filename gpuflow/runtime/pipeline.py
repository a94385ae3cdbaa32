"""A loaded pipeline: checked, and ready to be planned or compiled."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from gpuflow import ops, tracing
from gpuflow.backends.protocol import Machine
from gpuflow.driver.device import why_no_gpu
from gpuflow.errors import UsageError
from gpuflow.nodes.lower import lower
from gpuflow.nodes.scope import Tuning
from gpuflow.plan.model import Plan
from gpuflow.plan.options import Options
from gpuflow.plan.planner import make_plan
from gpuflow.runtime import machines, spread, tuned
from gpuflow.runtime.executor import Executor
from gpuflow.spec import document, validation
from gpuflow.spec.cursor import Cursor

if TYPE_CHECKING:
    import networkx as nx


def load(
    source: str | os.PathLike[str] | Mapping[str, Any], params: Mapping[str, Any] | None = None
) -> Pipeline:
    """Reads and checks a pipeline, and compiles its kernels. Needs no GPU and runs none of the user's code.

    Paths in a pipeline that is given as a mapping are relative to the current folder.
    """
    return Pipeline(source, params)


class Pipeline:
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
    ) -> Pipeline:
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
            return lower(self.spec, self.document, self.folder, self.overrides, target, tuning or {})

    def plan(self, options: Options | None = None) -> Plan:
        ordinal = None if why_no_gpu() else 0
        return make_plan(*tuned.apply(self.path, self.program, options or Options(), ordinal, self.lower))

    def compile(
        self,
        backend: str = "auto",
        *,
        device: int | str | Sequence[int] | None = None,
        ray: str | None = None,
        streams: int | None = None,
        in_flight: int | None = None,
        graph: bool = True,
        no_graph: bool = False,
        serial: bool = False,
        disable: Iterable[str] | None = None,
        outputs_on: Literal["host", "device"] = "host",
        shuffle: int | None = None,
        items: int | None = None,
    ) -> Executor:
        """Allocates, loads the models and captures the graphs. The keywords are ``gpuflow run``'s flags.

        ``disable`` names rewrites to switch off. ``items``, the number to come, spares the memory of
        slots that would stay empty. ``shuffle`` seeds a hostile order of steps on the CPU back end.
        """
        disabled = frozenset([disable] if isinstance(disable, str) else disable or ())
        options = Options(streams, in_flight, graph and not no_graph, serial, disabled, outputs_on)
        ordinals = parse_devices(device)
        if ray is not None or len(ordinals) > 1:
            spread.refuse_written_state(self.program)
        if ray is not None:
            from gpuflow.runtime.cluster import ClusterExecutor

            if device is not None or shuffle is not None:
                raise UsageError("Ray chooses the devices; leave out --device (and shuffle), or --ray")
            return ClusterExecutor(self, ray, backend, options)
        backend = machines.choose_backend("cuda" if backend == "auto" and any(ordinals) else backend)
        if backend == "cuda" and shuffle is not None:
            raise UsageError("shuffle is for the cpu back end")
        most_in_flight = items and -(-items // ((self.program.batch or 1) * len(ordinals)))

        def build(ordinal: int) -> Machine:
            if backend == "cpu":
                return machines.cpu_machine(
                    *tuned.apply(self.path, self.program, options, None, self.lower), shuffle
                )
            target = machines.target_of(ordinal)
            program = self.program if target == self.program.target else self.lower(target)
            return machines.cuda_machine(
                *tuned.apply(self.path, program, options, ordinal, self.lower), ordinal, most_in_flight
            )

        if len(ordinals) == 1:
            return Executor(build(ordinals[0]))
        if shuffle is not None:
            raise UsageError("shuffle is for one device")
        return Executor(spread.SpreadMachine(build, ordinals))


def parse_devices(device: int | str | Sequence[int] | None) -> tuple[int, ...]:
    listed = (
        device.split(",")
        if isinstance(device, str)
        else device
        if isinstance(device, Sequence)
        else [device or 0]
    )
    if not listed or not all(str(each).strip().isdecimal() for each in listed):
        raise UsageError(f"a device is a GPU's number, or several as in 0,1; not {device!r}")
    return tuple(map(int, listed))
