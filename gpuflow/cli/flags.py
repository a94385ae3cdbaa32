"""The flags that commands share."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from gpuflow.errors import UsageError, notice
from gpuflow.jobs.assignments import assignments

if TYPE_CHECKING:
    from gpuflow.pipeline import Pipeline

_DATA, _SCHEDULE, _SERVER = "Data", "Schedule", "Server"

PipelineFile = Annotated[
    str,
    Argument(
        metavar="PIPELINE", help="A YAML file, hf://OWNER/REPO, or a model's folder.", show_default=False
    ),
]
PipelineFiles = Annotated[
    list[str],
    Argument(
        metavar="PIPELINE...", help="YAML files, hf://OWNER/REPO, or models' folders.", show_default=False
    ),
]
Params = Annotated[list[str] | None, Option("--param", "-p", metavar="NAME=VALUE", help="Set a param.")]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        "-i",
        metavar="[NAME=]SRC",
        help="A file, TABLE:COLUMN, folder, glob, camera's URL or - (stdin).",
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
Keep = Annotated[
    list[str] | None,
    Option(
        metavar="A,B", help="Copy these columns of a table to the results, or '*' all.", rich_help_panel=_DATA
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
    bool, Option("--resume", help="Go on from the results that this job has left.", rich_help_panel=_DATA)
]
Recursive = Annotated[
    bool, Option("--recursive", "-r", help="Take a folder's subfolders too.", rich_help_panel=_DATA)
]
MaxWait = Annotated[
    float | None,
    Option(
        metavar="S",
        help="On stdin or a camera, let a batch leave after S seconds, though it is not full.",
        rich_help_panel=_DATA,
    ),
]
Decode = Annotated[
    str, Option(metavar="auto|gpu|cpu", help="Where JPEG and video are decoded.", rich_help_panel=_DATA)
]
Every = Annotated[int, Option(metavar="N", help="Keep each Nth frame of a video.", rich_help_panel=_DATA)]
Live = Annotated[
    bool,
    Option(
        "--live",
        help="Take a URL or a FIFO as a camera: drop late frames, and reconnect.",
        rich_help_panel=_DATA,
    ),
]
Fps = Annotated[
    str | None,
    Option(
        metavar="N[/D]",
        help="Frames a second, for video from other items; 30 by default.",
        rich_help_panel=_DATA,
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

_server = functools.partial(Option, rich_help_panel=_SERVER)
Host = Annotated[str, _server(metavar="ADDRESS", help="Any but loopback needs GPUFLOW_TOKEN, or --open.")]
Port = Annotated[int, _server(metavar="N", min=0, max=65535, help="For HTTP. 0 takes any that is free.")]
GrpcPort = Annotated[
    int | None, _server(metavar="N", min=0, max=65535, help="For gRPC, which is off without.")
]
Open = Annotated[bool, _server("--open", help="Let anyone in, with no token.")]
Workers = Annotated[int | None, _server(metavar="N", min=1, max=256, help="Processes that talk to clients.")]
Executors = Annotated[int | None, _server(metavar="N", min=1, max=64, help="Processes that run the models.")]
MaxBody = Annotated[str, _server(metavar="SIZE", help="A larger request gets 413.")]
MaxQueue = Annotated[
    int, _server(metavar="N", min=1, help="Past so many unanswered requests to a model, 503.")
]
MaxPixels = Annotated[int, _server(metavar="N", min=1, max=1 << 28, help="A larger picture gets 400.")]
SharedState = Annotated[
    bool, _server("--shared-state", help="Let all clients share the state that is written.")
]


def _positive(seconds: float) -> float:
    if not 0 < seconds <= 3600:
        raise UsageError(f"--seconds must be above 0 and at most 3600, not {seconds:g}")
    return seconds


Seconds = Annotated[
    float,
    Option(metavar="S", callback=_positive, help="How long to measure for, where --items does not say."),
]


def note_bucket(pipeline: Pipeline) -> None:
    """For the commands that study one plan."""
    for name, values in pipeline.program.bucket_values.items():
        notice(f"this is the bucket where {name} is {values[-1]}; for another, give -p {name}={values[0]}")


def load(path: str, params: Sequence[str] | None, arch: str | None = None) -> Pipeline:
    from dataclasses import replace

    from gpuflow.kernels.limits import check_arch
    from gpuflow.pipeline import Pipeline
    from gpuflow.runtime.machines import target_of
    from gpuflow.spec.document import scalar

    values = {
        name: scalar(text) if text else "" for name, text in assignments(params or (), "--param").items()
    }
    if arch is None:
        return Pipeline(path, values)
    check_arch(arch)
    return Pipeline(path, values, replace(target_of(None), arch=arch))
