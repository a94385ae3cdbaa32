"""HDF5, through h5py. A key is the path of a dataset."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpuflow.casting import is_extension
from gpuflow.data.boxes import BoxReader, slices
from gpuflow.data.formats.base import Contents, Format, Stored, choose_key
from gpuflow.engines import libraries
from gpuflow.errors import InputError
from gpuflow.ports import Port
from gpuflow.tensor import Array

#: Neighbouring pieces share packed chunks.
_CACHE_BYTES = 64 << 20


@dataclass(frozen=True, kw_only=True)
class _Dataset(Stored):
    """One that is in chunks, or in other files."""

    name: str

    @property
    def file_offset(self) -> None:
        return None

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        with _opened(self.path) as file:
            yield file[self.name]

    def load(self) -> Array:
        with self.open() as dataset:
            return _read(dataset, ())

    def rows(self, stream: Any, rows: range) -> Array:
        return _read(stream, slices((rows,)))

    def boxes(self) -> BoxReader:
        dataset = _opened(self.path)[self.name]
        return lambda box: _read(dataset, slices(box))


def _library() -> Any:
    return libraries.require("h5py", "HDF5")


def _opened(path: Path) -> Any:
    try:
        return _library().File(path, "r", rdcc_nbytes=_CACHE_BYTES, rdcc_nslots=10_007)
    except OSError as error:
        if error.errno:
            raise OSError(error.errno, os.strerror(error.errno)) from None
        raise InputError(f"it is not an HDF5 file, or it is damaged or truncated: {error}") from None


def _read(dataset: Any, index: tuple[slice, ...]) -> Array:
    try:
        return np.asarray(dataset[index])
    except OSError as error:
        plugins = dataset.id.get_create_plist()
        for code in (plugins.get_filter(at)[0] for at in range(plugins.get_nfilters())):
            if not _library().h5z.filter_avail(code):
                raise InputError(
                    f"'{dataset.name}' is packed by filter {code}, which h5py lacks; name a folder with that "
                    "plugin in HDF5_PLUGIN_PATH, or save it with gzip"
                ) from None
        raise InputError(f"'{dataset.name}' is damaged ({error}); copy or save it again") from None


def _datasets(file: Any) -> list[str]:
    names: list[str] = []
    try:
        file.visit_links(names.append)
        return [it for it in names if isinstance(file.get(it), _library().Dataset)]
    except (KeyError, RuntimeError) as error:
        raise InputError(f"the file is damaged ({error}); copy or save it again") from None


def _keys(path: Path) -> list[str]:
    with _opened(path) as file:
        return _datasets(file)


def _inspect(path: Path, key: str | None, port: Port) -> Stored:
    with _opened(path) as file:
        if not (key and isinstance(dataset := file.get(key), _library().Dataset)):
            dataset = file[key := choose_key(_datasets(file), key and key.strip("/"), port, path)]
        if dataset.shape is None:
            raise InputError(f"'{key}' is empty, and has no shape")
        _require_sources(dataset)
        is_plain = dataset.file == file and dataset.dtype.kind in "iuf" and dataset.id.get_storage_size()
        is_plain = is_plain and dataset.id.get_type() == _library().h5t.py_create(dataset.dtype)
        if is_plain and (start := dataset.id.get_offset()) is not None:
            return Stored(path, dataset.shape, dataset.dtype, start)
        return _Dataset(path, dataset.shape, dataset.dtype, name=key)


def _require_sources(dataset: Any) -> None:
    """HDF5 would give a fill value for each part of a virtual dataset whose file is missing."""
    folder = Path(dataset.file.filename).parent
    for name in {it.file_name for it in dataset.virtual_sources()} if dataset.is_virtual else ():
        if not any((folder / it).exists() for it in (name, Path(name).name)):
            raise InputError(f"'{dataset.name}' takes a part from {name}, which is missing")


def _write(file: IO[bytes], arrays: Mapping[str, Contents]) -> None:
    """h5py lays the file out, and the elements then go to their places."""
    h5py, starts = _library(), {}
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    with h5py.File(file, "w") as made:
        for key, it in arrays.items():
            dataset = made.create_dataset(key, it.shape, it.dtype, dcpl=settings, fill_time="never")
            starts[key] = dataset.id.get_offset() or 0
    for key, it in arrays.items():
        file.seek(starts[key])
        file.writelines(it.chunks)


def _objection(port: Port, suffix: str) -> str | None:
    if "\0" in port.name or {"", "."} & set(port.name.removeprefix("/").split("/")):
        return f"that is no path of a dataset; give one such as F{suffix}:group/name"
    _library()
    return f"the format has no {port.dtype.name}; use .safetensors" if is_extension(port.dtype) else None


FORMAT = Format(_inspect, _write, objection=_objection, keys=_keys)
