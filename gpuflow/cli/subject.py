"""The flags that ``profile``, ``verify`` and ``tune`` share, declared once."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from gpuflow.cli import flags
from gpuflow.errors import UsageError

if TYPE_CHECKING:
    from gpuflow.tools.subject import Subject

#: Reads the pipeline and compiles its kernels, which a command leaves until its own flags are checked.
Loader: TypeAlias = Callable[[], "Subject"]


def _load(
    pipeline: flags.PipelineFile,
    inputs: flags.Inputs = None,
    params: flags.Params = None,
    items: flags.Items = None,
    backend: flags.Backend = "auto",
    device: flags.OneDevice = None,
    streams: flags.Streams = None,
    in_flight: flags.InFlight = None,
    no_graph: flags.NoGraph = False,
    serial: flags.Serial = False,
    disable: flags.Disable = None,
) -> Any:
    from gpuflow.plan.options import Options
    from gpuflow.runtime.machines import choose_backend
    from gpuflow.runtime.pipeline import parse_devices
    from gpuflow.tools.subject import Subject

    options = Options(streams, in_flight, not no_graph, serial, frozenset(disable or ()))
    sources = flags.assignments(inputs, "--input")
    ordinal, *others = parse_devices(device)
    if others:
        raise UsageError(f"this command studies one GPU at a time; give --device {ordinal}, not {device}")
    loaded = flags.load(pipeline, params)
    on_gpu = choose_backend("cuda" if backend == "auto" and ordinal else backend) == "cuda"
    return Subject(loaded, ordinal if on_gpu else None, options, sources, items)


def with_subject(command: Callable[..., None]) -> Callable[..., None]:
    """Puts the shared flags in place of the command's first parameter, a ``Loader``."""
    shared = inspect.signature(_load, eval_str=True).parameters
    _, *own = inspect.signature(command, eval_str=True).parameters.values()

    def wrapper(**values: Any) -> None:
        command(functools.partial(_load, **{name: values.pop(name) for name in shared}), **values)

    parameters = [*shared.values(), *own]
    wrapper.__name__, wrapper.__doc__ = command.__name__, command.__doc__
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return wrapper
