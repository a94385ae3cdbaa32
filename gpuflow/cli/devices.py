"""``gpuflow devices``."""

from __future__ import annotations

from collections.abc import Callable
from importlib import metadata
from typing import Any

from gpuflow import cache
from gpuflow.backends.cuda.decoding import nvdec, nvjpeg
from gpuflow.cli.terminal import print_json, say
from gpuflow.data import media
from gpuflow.driver import device
from gpuflow.engines import registry
from gpuflow.errors import GpuflowError, format_bytes
from gpuflow.kernels import compile
from gpuflow.threads import cores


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
        "cpu_cores": cores(),
        "libraries": {**driver, "cuda-bindings": metadata.version("cuda-bindings"), **compile.versions()},
        "engines": registry.versions(),
        "decoders": _decoders(bool(gpus)),
        "cache": str(cache.directory()),
    }


def _decoders(has_gpu: bool) -> dict[str, str]:
    """Each one's version and use, or why it cannot be used."""

    def on_gpu(describe: Callable[[], str]) -> Callable[[], str]:
        return describe if has_gpu else lambda: "needs a GPU"

    found = {}
    for name, describe in {
        "Pillow": lambda: f"{metadata.version('pillow')}, for images",
        "PyAV": lambda: f"{media.pyav().__version__}, for video and audio",
        "nvJPEG": on_gpu(nvjpeg.describe),
        "NVDEC": on_gpu(nvdec.describe),
    }.items():
        try:
            found[name] = describe()
        except GpuflowError as error:
            found[name] = error.message
    return found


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
    say("decoders:" + "".join(f"\n  {name}: {state}" for name, state in found["decoders"].items()))
    say(f"cache: {found['cache']}")
