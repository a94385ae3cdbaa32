"""The commands and their flags."""

from __future__ import annotations

import importlib
import shlex
from pathlib import Path
from typing import Annotated

import typer

import gpuflow
from gpuflow import garbage
from gpuflow.cli import flags, groups
from gpuflow.cli.terminal import print_json, say
from gpuflow.driver.head_start import start_first_gpu
from gpuflow.errors import UsageError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"gpuflow {gpuflow.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Run GPU pipelines written in YAML, on CUDA streams and graphs or on the CPU."""


@app.command()
@groups.taking(groups.schedule)
def run(
    schedule: groups.Schedule,
    pipeline: flags.PipelineFile,
    inputs: flags.Inputs = None,
    outputs: flags.Outputs = None,
    keep: flags.Keep = None,
    dumps: flags.Dumps = None,
    params: flags.Params = None,
    items: flags.Items = None,
    recursive: flags.Recursive = False,
    resume: flags.Resume = False,
    on_error: flags.OnError = "stop",
    decode: flags.Decode = "auto",
    every: flags.Every = 1,
    live: flags.Live = False,
    fps: flags.Fps = None,
    backend: flags.Backend = "auto",
    device: flags.Device = None,
    ray: flags.Ray = None,
    max_wait: flags.MaxWait = None,
    json: flags.Json = False,
) -> None:
    """Run a pipeline. On its default data, its results are checked against 'expect'."""
    if backend != "cpu" and device in (None, "0") and ray is None:
        start_first_gpu()
    with garbage.importing():
        importlib.import_module("gpuflow.jobs.job")
        from gpuflow.cli.run import show

    settings = groups.as_keywords(schedule())
    settings |= {"backend": backend, "device": device, "ray": ray, "decode": decode, "max_wait": max_wait}
    settings |= {"items": items, "resume": resume, "on_error": on_error, "recursive": recursive}
    settings |= {"every": every, "live": live, "fps": fps, "dump": dumps, "keep": keep}
    show(flags.load(pipeline, params), json, sources=inputs, destinations=outputs, **settings)


@app.command()
@groups.taking(groups.schedule)
def serve(
    schedule: groups.Schedule,
    pipelines: flags.PipelineFiles,
    params: flags.Params = None,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = 8000,
    grpc_port: flags.GrpcPort = None,
    is_open: flags.Open = False,
    workers: flags.Workers = None,
    executors: flags.Executors = None,
    max_body: flags.MaxBody = "64MiB",
    max_queue: flags.MaxQueue = 1024,
    max_pixels: flags.MaxPixels = 1 << 26,
    shared_state: flags.SharedState = False,
    decode: flags.Decode = "auto",
    backend: flags.Backend = "auto",
    device: flags.Device = None,
) -> None:
    """Answer requests over HTTP and gRPC. Those of all clients share batches."""
    with garbage.importing():
        from gpuflow.cli.serve import settings_from, show

    where = {"host": host, "port": port, "grpc_port": grpc_port, "is_open": is_open}
    processes = {"workers": workers or 0, "executors": executors or 0}
    settings = settings_from(max_body, **where, **processes, max_queue=max_queue, max_pixels=max_pixels)
    show(settings, pipelines, params or (), shared_state, schedule(), backend, device, decode)


@app.command()
def check(
    pipelines: flags.PipelineFiles,
    params: flags.Params = None,
    arch: flags.Arch = None,
    json: flags.Json = False,
) -> None:
    """Validate, compile the kernels and check the models. Needs no GPU, and runs none of your code."""
    from gpuflow.cli.check import check_all

    raise typer.Exit(check_all(pipelines, params, arch, json))


@app.command()
@groups.taking(groups.schedule)
def plan(
    schedule: groups.Schedule,
    pipeline: flags.PipelineFile,
    params: flags.Params = None,
    arch: flags.Arch = None,
    json: flags.Json = False,
    dot: Annotated[bool, typer.Option("--dot", help="Print a Graphviz graph.")] = False,
    why: Annotated[
        tuple[str, str] | None, typer.Option(metavar="A B", help="Say what orders two nodes, if anything.")
    ] = None,
) -> None:
    """Show the streams, events and memory, and the reason for each edge. Needs no GPU."""
    from gpuflow.plan import render

    if dot and (json or why):
        raise UsageError(f"choose one of {'--json' if json else '--why'} and --dot")
    options = schedule()
    flags.note_bucket(loaded := flags.load(pipeline, params, arch))
    made = loaded.plan(options)
    if why:
        from gpuflow.tools.why import why as explain

        answer = explain(made, *why)
        print_json(answer.as_json()) if json else say(answer.as_text())
    elif json:
        print_json(render.as_json(made))
    else:
        say(render.as_dot(made) if dot else render.as_text(made))


@app.command()
@groups.taking(groups.workload)
def verify(load: groups.Loader, json: flags.Json = False) -> None:
    """Check 'expect', each node's use of memory, and the optimised run against the serial one."""
    from gpuflow.cli.verify import show

    raise typer.Exit(show(load(), json))


@app.command()
@groups.taking(groups.workload)
def profile(
    load: groups.Loader,
    seconds: flags.Seconds = 1.0,
    trace: Annotated[Path | None, typer.Option(metavar="F.json", help="Write a trace for Perfetto.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="F.html", help="Write one offline page.")] = None,
    nsys: Annotated[
        Path | None, typer.Option(metavar="F.nsys-rep", help="Also record with Nsight Systems.")
    ] = None,
    json: flags.Json = False,
) -> None:
    """Show the time of each node, how much overlaps, and what limits the rate."""
    from gpuflow.cli.profile import show

    flags.note_bucket((workload := load()).pipeline)
    show(workload, seconds, trace, html, nsys, json)


@app.command()
@groups.taking(groups.workload)
def tune(load: groups.Loader, seconds: flags.Seconds = 0.5, json: flags.Json = False) -> None:
    """Search launch and schedule settings, and save the best beside the pipeline for later runs."""
    from gpuflow.cli.tune import show

    show(load(), seconds, json)


@app.command()
def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", show_default=False)],
    model: Annotated[
        str | None,
        typer.Option("--from", metavar="MODEL", help="hf://OWNER/REPO, or a folder from save_pretrained."),
    ] = None,
    json: flags.Json = False,
) -> None:
    """Write a pipeline that runs at once: a starter, or that of a model."""
    from gpuflow.tools.new import create

    files = create(folder, model)
    if json:
        print_json({"files": list(map(str, files))})
    else:
        for file in files:
            say(f"wrote {file}")
        say(f"next: gpuflow run {shlex.quote(str(files[0]))}")


@app.command()
def devices(json: flags.Json = False) -> None:
    """Show the GPUs, libraries, inference engines and decoders that were found."""
    from gpuflow.cli.devices import show

    show(json)


@app.command()
def schema() -> None:
    """Print the JSON Schema of the pipeline format, for editors."""
    from gpuflow.spec.validation import json_schema

    say(json_schema().removesuffix("\n"))
