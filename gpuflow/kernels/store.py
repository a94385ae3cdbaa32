"""Modules in the disk cache: JSON for the description, then the PTX and the cubin."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow import cache
from gpuflow.kernels.model import CType, Kernel, Module, Source, Variable
from gpuflow.tensor import DTYPES

_KIND = "kernels"


def save(module: Module) -> None:
    description = [module.compiler, list(module.kernels.values()), list(module.variables.values())]
    parts = json.dumps(description, default=_plain).encode(), module.ptx.encode(), module.cubin
    cache.put(_KIND, module.key, b"\0".join(parts))


def load(key: str, source: Source, arch: str, headers: tuple[Path, ...]) -> Module | None:
    data = cache.get(_KIND, key)
    if data is None:
        return None
    description, ptx, cubin = data.split(b"\0", 2)
    compiler, kernels, variables = json.loads(description)
    return Module(
        source,
        arch,
        key,
        compiler,
        cubin,
        ptx.decode(),
        {fields["function"]: _kernel(fields) for fields in kernels},
        {fields["name"]: Variable(**fields | {"dtype": DTYPES.get(fields["dtype"])}) for fields in variables},
        headers,
    )


def _plain(value: Any) -> object:
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, frozenset):
        return sorted(value)
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _kernel(fields: dict[str, Any]) -> Kernel:
    fields["parameters"] = tuple(map(_ctype, fields["parameters"]))
    fields["cluster"] = fields["cluster"] and tuple(fields["cluster"])
    fields["uses"], fields["writes"] = frozenset(fields["uses"]), frozenset(fields["writes"])
    return Kernel(**fields)


def _ctype(fields: dict[str, Any]) -> CType:
    fields["dtype"] = DTYPES.get(fields["dtype"])
    fields["pointee"] = fields["pointee"] and _ctype(fields["pointee"])
    fields["members"] = tuple((offset, _ctype(member)) for offset, member in fields["members"])
    return CType(**fields)
