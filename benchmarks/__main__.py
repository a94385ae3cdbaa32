"""Runs the benchmarks, checks their results, and prints Markdown tables."""

from __future__ import annotations

import argparse
import importlib
import sys
import traceback

from benchmarks import measure
from benchmarks.measure import HEADER, Comparison
from gpuflow.driver import device
from gpuflow.errors import GpuflowError

WORKLOADS = {
    "hub": "models.uncompiled",
    "hub-compiled": "models.compiled",
    "command": "commands.bare",
    "command-few": "commands.few",
    "command-many": "commands.many",
    "command-detect": "commands.detect",
    "command-text": "texts.command",
    "minilm": "texts.minilm",
    "mpnet": "texts.mpnet",
    "reranker": "texts.reranker",
    "shards": "texts.shards",
    "serve": "servers.jpegs",
    "serve-text": "servers.minilm",
    "camera": "camera.watch",
    "detect": "jobs.detect",
    "generate": "jobs.generate",
    "stream": "streaming.run",
    "chain": "graphs.chain",
    "wide": "graphs.wide",
    "latency": "small.latency",
    "gather": "small.gather",
    "classify": "examples.classify",
    "live": "serving.live",
    "threads": "serving.threads",
    "submit": "serving.submit",
    "arun": "samples.arun",
    "rows": "samples.rows",
    "skip": "samples.skip",
    "tiny": "tiny.run",
    "jpeg": "decoding.jpeg",
    "jpeg-default": "decoding.default",
    "decode-cpu": "decoding.on_cpu",
    "video": "decoding.video",
    "memory": "decoding.memory",
    "whisper": "long.whisper",
    "stencil": "long.stencil",
    "fused": "compute.fused",
    "nms": "compute.nms",
    "matched": "compute.matched",
    "cold": "compute.cold",
    "science-k-means": "science.k_means",
    "science-monte-carlo": "science.monte_carlo",
    "science-scatter": "science.scatter",
    "science-sort": "science.sort",
    "science-filters": "science.filters",
    "science-sparse": "science.sparse_solver",
    "jacobi": "examples.jacobi",
    "solver": "decisions.solver",
    "branch": "decisions.branch",
    "buckets": "decisions.buckets",
    "split": "decisions.split",
    "soak": "soak.run",
    "serve-soak": "server_soak.run",
    "planning": "planning.run",
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(WORKLOADS)}; all by default"
    )
    parser.add_argument("--rounds", type=int, default=measure.ROUNDS, metavar="N", help="of each comparison")
    arguments = parser.parse_args()
    names, measure.ROUNDS = arguments.names or list(WORKLOADS), arguments.rounds
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"unknown workload: {', '.join(sorted(unknown))}")
    if reason := device.why_no_gpu():
        print(f"Only planning can be measured, because {reason}.")
        names = [name for name in names if name == "planning"]
    else:
        print(f"{device.device(0).name}, CUDA {'.'.join(map(str, device.driver_version()))}\n\n{HEADER}")

    failed = False
    for name in names:
        module, function = WORKLOADS[name].split(".")
        try:
            for index, line in enumerate(
                getattr(importlib.import_module(f"benchmarks.{module}"), function)()
            ):
                print(line.row() if isinstance(line, Comparison) else "\n" * (not index) + line, flush=True)
        except GpuflowError as error:
            failed = True
            print(f"{name}: {error}", file=sys.stderr)
        except Exception:
            failed = True
            traceback.print_exc()
    return int(failed or not names)


if __name__ == "__main__":
    sys.exit(main())
