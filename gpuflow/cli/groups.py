"""Groups of flags that several commands take, each declared once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from gpuflow.cli import flags
from gpuflow.errors import UsageError

if TYPE_CHECKING:
    from gpuflow.plan.options import Options
    from gpuflow.tools.workload import Workload

Command: TypeAlias = Callable[..., Any]
#: What a command gets for a group. Calling it checks the flags, and imports what they need.
Schedule: TypeAlias = Callable[[], "Options"]
Loader: TypeAlias = Callable[[], "Workload"]


def taking(group: Command) -> Callable[[Command], Command]:
    """Takes a command's first parameter away, adds the group's flags, and passes the group bound to them."""
    shared = inspect.signature(group, eval_str=True).parameters

    def decorate(command: Command) -> Command:
        _, *own = inspect.signature(command, eval_str=True).parameters.values()

        def wrapper(**values: Any) -> Any:
            return command(functools.partial(group, **{name: values.pop(name) for name in shared}), **values)

        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *shared.values())]
        wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return wrapper

    return decorate


def schedule(
    streams: flags.Streams = None,
    in_flight: flags.InFlight = None,
    no_graph: flags.NoGraph = False,
    serial: flags.Serial = False,
    disable: flags.Disable = None,
) -> Any:
    from gpuflow.plan.options import Options

    disabled = frozenset(name.strip() for names in disable or () for name in names.split(","))
    return Options(streams, in_flight, not no_graph, serial, disabled)


def as_keywords(options: Options) -> dict[str, Any]:
    """The schedule's flags, as ``compile`` takes them."""
    return {name: getattr(options, name) for name in ("streams", "in_flight", "graph", "serial", "disable")}


@taking(schedule)
def workload(
    options: Schedule,
    pipeline: flags.PipelineFile,
    inputs: flags.Inputs = None,
    params: flags.Params = None,
    items: flags.Items = None,
    backend: flags.Backend = "auto",
    device: flags.OneDevice = None,
    decode: flags.Decode = "auto",
    every: flags.Every = 1,
    recursive: flags.Recursive = False,
) -> Any:
    from gpuflow.jobs import bindings
    from gpuflow.pipeline import parse_devices
    from gpuflow.runtime.machines import check_decode, choose_backend
    from gpuflow.tools.workload import Workload

    chosen = options()
    ordinal, *others = parse_devices(device)
    if others:
        raise UsageError(f"this command studies one GPU at a time; give --device {ordinal}, not {device}")
    loaded = flags.load(pipeline, params)
    sources = bindings.sources(inputs, loaded.program)
    backend = choose_backend(backend, [ordinal])
    check_decode(decode, backend)
    return Workload(
        loaded, ordinal if backend == "cuda" else None, chosen, sources, items, decode, every, recursive
    )
