"""The commands and their flags."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import gpuflow
from gpuflow.cli import flags
from gpuflow.cli.terminal import print_json
from gpuflow.errors import UsageError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"gpuflow {gpuflow.__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Run GPU pipelines written in YAML, on CUDA streams and graphs or on the CPU."""


@app.command()
def run(
    pipeline: flags.PipelineFile,
    inputs: flags.Inputs = None,
    outputs: flags.Outputs = None,
    params: flags.Params = None,
    items: flags.Items = None,
    resume: flags.Resume = False,
    backend: flags.Backend = "auto",
    device: flags.Device = None,
    ray: flags.Ray = None,
    streams: flags.Streams = None,
    in_flight: flags.InFlight = None,
    no_graph: flags.NoGraph = False,
    serial: flags.Serial = False,
    disable: flags.Disable = None,
    json: flags.Json = False,
) -> None:
    """Run a pipeline. On its default data, its results are checked against 'expect'."""
    from gpuflow.cli.run import Job, run_job

    settings = {
        "backend": backend,
        "device": device,
        "ray": ray,
        "streams": streams,
        "in_flight": in_flight,
        "no_graph": no_graph,
        "serial": serial,
        "disable": disable or (),
    }
    sources, destinations = flags.assignments(inputs, "--input"), flags.assignments(outputs, "--output")
    run_job(Job(flags.load(pipeline, params), sources, destinations, items, resume, settings), json)


@app.command()
def check(
    pipelines: Annotated[list[Path], typer.Argument(metavar="PIPELINE...", show_default=False)],
    params: flags.Params = None,
    arch: flags.Arch = None,
    json: flags.Json = False,
) -> None:
    """Validate, compile the kernels and check the models. Needs no GPU, and runs none of your code."""
    from gpuflow.cli.check import check_all

    raise typer.Exit(check_all(pipelines, params, arch, json))


@app.command()
def plan(
    pipeline: flags.PipelineFile,
    params: flags.Params = None,
    streams: flags.Streams = None,
    in_flight: flags.InFlight = None,
    no_graph: flags.NoGraph = False,
    serial: flags.Serial = False,
    disable: flags.Disable = None,
    arch: flags.Arch = None,
    json: flags.Json = False,
    dot: Annotated[bool, typer.Option("--dot", help="Print a Graphviz graph.")] = False,
) -> None:
    """Show the streams, events and memory, and the reason for each edge. Needs no GPU."""
    from gpuflow.plan import render
    from gpuflow.plan.options import Options

    if json and dot:
        raise UsageError("choose one of --json and --dot")
    options = Options(streams, in_flight, not no_graph, serial, frozenset(disable or ()))
    made = flags.load(pipeline, params, arch).plan(options)
    if json:
        print_json(render.as_json(made))
    else:
        print(render.as_dot(made) if dot else render.as_text(made))


@app.command()
def devices(json: flags.Json = False) -> None:
    """Show the GPUs, libraries and inference engines that were found."""
    from gpuflow.cli.devices import show

    show(json)


@app.command()
def schema() -> None:
    """Print the JSON Schema of the pipeline format, for editors."""
    from gpuflow.spec.validation import json_schema

    print(json_schema(), end="")
