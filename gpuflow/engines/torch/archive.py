"""Loads a ``.pt2`` file on the host, whatever device it was saved on and whatever class it returns."""

from __future__ import annotations

import io
import json
import shutil
import tempfile
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch

from gpuflow.errors import SpecError


def load(path: Path) -> Any:
    """``torch.export.load`` has no ``map_location``, so it is given a changed copy."""
    try:
        with tempfile.NamedTemporaryFile(suffix=".pt2") as copy, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of PyTorch's own loader, and nothing that a user can mend
            with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
                for name in source.namelist():
                    with source.open(name) as old, target.open(name, "w", force_zip64=True) as new:
                        _copy(name, old, new)
            copy.flush()
            return torch.export.load(copy.name)
    except Exception as error:
        raise SpecError(f"torch {torch.__version__} cannot load {path.name}: {error}") from error


def _copy(name: str, old: Any, new: Any) -> None:
    if name.endswith(("models/model.json", "_config.json")):
        document = json.load(old, object_hook=_on_host)
        if name.endswith("models/model.json"):
            _return_a_tuple(document["graph_module"])
        new.write(json.dumps(document).encode())
    elif "/sample_inputs/" not in name:  # those may be pickled tensors of a GPU
        shutil.copyfileobj(old, new)
    else:
        torch.save(((), {}), empty := io.BytesIO())
        new.write(empty.getvalue())


def _on_host(part: dict[str, Any]) -> dict[str, Any]:
    return {"type": "cpu", "index": None} if part.keys() == {"type", "index"} else part


def _return_a_tuple(module: Any) -> None:
    """Another class would have to be registered in this process."""
    count = sum("user_output" in it for it in module["signature"]["output_specs"])
    layout = torch.utils._pytree.tree_structure((0,) * count)
    module["module_call_graph"][0]["signature"]["out_spec"] = torch.utils._pytree.treespec_dumps(layout)
