"""``gpuflow devices``."""

from __future__ import annotations

import os
from importlib import metadata
from typing import Any

from gpuflow import cache
from gpuflow.cli.terminal import print_json, say
from gpuflow.driver import device
from gpuflow.engines import registry
from gpuflow.errors import format_bytes
from gpuflow.kernels import compile


def survey() -> dict[str, Any]:
    gpus = [
        {
            "index": gpu.ordinal,
            "name": gpu.name,
            "compute_capability": "{}.{}".format(*gpu.capability),
            "sm_count": gpu.sm_count,
            "memory_bytes": gpu.total_bytes,
        }
        for gpu in device.devices()
    ]
    driver = {"driver": "CUDA {}.{}".format(*device.driver_version())} if gpus else {}
    return {
        "gpus": gpus,
        "no_gpu_because": device.why_no_gpu(),
        "cpu_cores": len(os.sched_getaffinity(0)),
        "libraries": {**driver, "cuda-bindings": metadata.version("cuda-bindings"), **compile.versions()},
        "engines": registry.versions(),
        "cache": str(cache.directory()),
    }


def show(json: bool) -> None:
    found = survey()
    if json:
        print_json(found)
        return
    for gpu in found["gpus"]:
        say(
            f"GPU {gpu['index']}: {gpu['name']}, compute capability {gpu['compute_capability']}, "
            f"{gpu['sm_count']} SMs, {format_bytes(gpu['memory_bytes'])}"
        )
    if not found["gpus"]:
        say(f"no GPU: {found['no_gpu_because']}")
    say(f"CPU: {found['cpu_cores']} cores")
    for group in ("libraries", "engines"):
        say(f"{group}: {', '.join(f'{name} {version}' for name, version in found[group].items()) or 'none'}")
    say(f"cache: {found['cache']}")
