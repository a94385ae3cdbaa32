"""The flags that commands share."""

from __future__ import annotations

from collections.abc import Container, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gpuflow.errors import UsageError

if TYPE_CHECKING:
    from gpuflow.ops import Program
    from gpuflow.runtime.pipeline import Pipeline

_DATA, _SCHEDULE = "Data", "Schedule"

PipelineFile = Annotated[
    Path, Argument(metavar="PIPELINE", help="A pipeline's YAML file.", show_default=False)
]
Params = Annotated[list[str] | None, Option("--param", "-p", metavar="NAME=VALUE", help="Set a param.")]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        "-i",
        metavar="[NAME=]SRC",
        help="A file, folder, glob or - (stdin).",
        rich_help_panel=_DATA,
    ),
]
Outputs = Annotated[
    list[str] | None,
    Option(
        "--output",
        "-o",
        metavar="[NAME=]DEST",
        help="A file, folder/ or - (stdout). Without NAME, for all the others.",
        rich_help_panel=_DATA,
    ),
]
Dumps = Annotated[
    list[str] | None,
    Option("--dump", metavar="BUF=DEST", help="Save any buffer, as -o would.", rich_help_panel=_DATA),
]
Items = Annotated[
    int | None,
    Option(
        metavar="N", help="Stop after N items; single or default data is repeated.", rich_help_panel=_DATA
    ),
]
Resume = Annotated[
    bool, Option("--resume", help="Skip the items that the outputs hold.", rich_help_panel=_DATA)
]
MaxWait = Annotated[
    float | None,
    Option(
        metavar="S",
        help="On stdin, let a batch leave after S seconds, though it is not full.",
        rich_help_panel=_DATA,
    ),
]
Decode = Annotated[
    str, Option(metavar="auto|gpu|cpu", help="Where JPEG and video are decoded.", rich_help_panel=_DATA)
]
Every = Annotated[int, Option(metavar="N", help="Keep each Nth frame of a video.", rich_help_panel=_DATA)]
Fps = Annotated[
    float | None,
    Option(
        metavar="N", help="Frames a second, for video from other items; 30 by default.", rich_help_panel=_DATA
    ),
]
OnError = Annotated[
    str,
    Option(
        metavar="stop|skip",
        help="What to do at an item that cannot be read, or fails.",
        rich_help_panel=_DATA,
    ),
]
Backend = Annotated[str, Option(metavar="auto|cuda|cpu", help="auto takes the CPU when there is no GPU.")]
Device = Annotated[str | None, Option(metavar="0[,1...]", help="The GPU, or GPUs to spread items over.")]
OneDevice = Annotated[str | None, Option("--device", metavar="N", help="The GPU.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="A Ray cluster to spread items over, or local.")]
Streams = Annotated[
    int | None, Option(metavar="N", help="At most N streams an item.", rich_help_panel=_SCHEDULE)
]
InFlight = Annotated[
    int | None, Option(metavar="N", help="Items in flight at once.", rich_help_panel=_SCHEDULE)
]
NoGraph = Annotated[bool, Option("--no-graph", help="Queue each step by itself.", rich_help_panel=_SCHEDULE)]
Serial = Annotated[
    bool,
    Option(
        "--serial",
        help="One stream, one item, no reuse of memory, and a wait after each node.",
        rich_help_panel=_SCHEDULE,
    ),
]
Disable = Annotated[
    list[str] | None,
    Option(metavar="REWRITE[,...]", help="Switch off rewrites that `plan` shows.", rich_help_panel=_SCHEDULE),
]
Arch = Annotated[str | None, Option(metavar="sm_80", help="Compile for another GPU than this machine's.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _positive(seconds: float) -> float:
    if not 0 < seconds <= 3600:
        raise UsageError(f"--seconds must be above 0 and at most 3600, not {seconds:g}")
    return seconds


Seconds = Annotated[
    float,
    Option(metavar="S", callback=_positive, help="How long to measure for, where --items does not say."),
]


def assignments(given: Sequence[str] | None, flag: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for text in given or ():
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise UsageError(f"{flag} takes NAME=VALUE, not '{text}'")
        if name in found:
            raise UsageError(f"{flag} gives '{name}' twice")
        found[name] = value
    return found


def sources(given: Sequence[str] | None, program: Program) -> dict[str, str]:
    """One without a name is for the input that is left."""
    named, bare, left = _places(given, "--input", program.inputs)
    if len(left) > 1:
        raise UsageError(f"--input {bare} could be for {' or '.join(left)}; write NAME=SRC")
    return named | dict.fromkeys(left, bare)


def destinations(given: Sequence[str] | None, program: Program, dumped: Container[str]) -> dict[str, str]:
    """One without a name is for the outputs that are left, as far as they suit it."""
    from gpuflow.data.output_paths import takers

    results = [name for name in (*program.outputs, *program.final) if name not in dumped]
    named, bare, left = _places(given, "--output", results)
    ports = [program.endpoints[name].port for name in left]
    return named | dict.fromkeys(takers(bare, ports, program.final), bare)


def _places(
    given: Sequence[str] | None, flag: str, names: Sequence[str]
) -> tuple[dict[str, str], str, list[str]]:
    """Those with a name; the one without; and the names that it may be for."""
    named = assignments([text for text in given or () if "=" in text], flag)
    if not (bare := [text for text in given or () if "=" not in text]):
        return named, "", []
    if len(bare) > 1:
        raise UsageError(f"only one {flag} may lack a NAME=, but '{bare[0]}' and '{bare[1]}' both do")
    if bare[0] in names and not Path(bare[0]).exists():
        raise UsageError(f"{flag} takes NAME=VALUE, and '{bare[0]}' is only the name")
    if not (left := [name for name in names if name not in named]):
        raise UsageError(f"the pipeline has no {flag[2:]} left for {flag} {bare[0]}")
    return named, bare[0], left


def load(path: Path, params: Sequence[str] | None, arch: str | None = None) -> Pipeline:
    from dataclasses import replace

    from gpuflow.kernels.limits import check_arch
    from gpuflow.runtime.machines import target_of
    from gpuflow.runtime.pipeline import Pipeline
    from gpuflow.spec.document import scalar

    values = {name: scalar(text) if text else "" for name, text in assignments(params, "--param").items()}
    if arch is None:
        return Pipeline(path, values)
    check_arch(arch)
    return Pipeline(path, values, replace(target_of(None), arch=arch))
