"""Whether the installed ONNX Runtime reads a model's version of the format, and of its operators."""

from __future__ import annotations

from pathlib import Path

import onnx.parser

from gpuflow import cache
from gpuflow.engines import libraries
from gpuflow.engines.onnx import reading
from gpuflow.errors import SpecError

_PROBE = '<ir_version: {}, opset_import: ["": {}]> probe (float[1] x) => (float[1] y) {{ y = Identity(x) }}'
_OLD_FORMAT, _OLD_OPSET = 8, 13


def check_versions(path: Path) -> None:
    model, version = reading.outline(path), libraries.version("onnxruntime")
    opset = max((it.version for it in model.opset_import if it.domain in ("", "ai.onnx")), default=0)
    probes = {
        f"opset {opset}": (_OLD_FORMAT, opset),
        f"IR version {model.ir_version}": (model.ir_version, _OLD_OPSET),
    }
    for what, probe in probes.items():
        if (probe[0] > _OLD_FORMAT or probe[1] > _OLD_OPSET) and not _loads(_PROBE.format(*probe), version):
            raise SpecError(
                f"{path.name} has {what}, which is too new for onnxruntime {version}: "
                "export it with an older one, or upgrade onnxruntime"
            )


def _loads(text: str, version: str) -> bool:
    """It publishes no limits, so it is given a model of one node. The user's own is not opened."""

    def attempt() -> bytes:
        ort = libraries.require("onnxruntime", "checking a model's opset")
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        data = onnx.parser.parse_model(text).SerializeToString()
        try:
            ort.InferenceSession(data, options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception:  # its exceptions share no base
            return b""
        return b"loads"

    return bool(cache.cached("opsets", cache.digest(text, version), attempt))
