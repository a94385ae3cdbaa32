"""NumPy's .npz: a zip archive of .npy files, which are unpacked as they are read."""

from __future__ import annotations

import contextlib
import struct
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from gpuflow.data.formats import npy
from gpuflow.data.formats.base import Contents, Format, Stored, choose_key
from gpuflow.errors import InputError
from gpuflow.ports import Port

#: The fixed part of a member's own header, which ends with the lengths of the two parts that follow.
_LOCAL_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True, kw_only=True)
class _Member(Stored):
    name: str
    #: Where the member begins in the archive, unless it is compressed.
    position: int | None

    @property
    def file_offset(self) -> int | None:
        return None if self.position is None or self.fortran_order else self.position + self.start

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with zipfile.ZipFile(self.path) as archive, archive.open(self.name) as stream:
            stream.read(self.start)  # seeking past the header would turn the checksum off
            yield stream


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    return {info.filename[:-4]: info for info in archive.infolist() if info.filename[-4:] == ".npy"}


def _keys(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return list(_members(archive))


def _inspect(path: Path, key: str | None, port: Port) -> Stored:
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            members = _members(archive)
            info = members[choose_key(members, key, port, path)]
            with archive.open(info.filename) as stream:
                array = npy.read_header(stream, path, info.file_size)
            position = None
            if info.compress_type == zipfile.ZIP_STORED:
                file.seek(info.header_offset)
                lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
                position = file.tell() + sum(lengths)
    except (RuntimeError, ValueError) as error:  # a password, an unknown compression, a garbled name
        raise InputError(f"cannot unpack it ({error}); save it with numpy.savez") from None
    return _Member(**vars(array), name=info.filename, position=position)


def _write(file: IO[bytes], arrays: Mapping[str, Contents]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for key, contents in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                npy.write(member, {key: contents})


def _objection(port: Port, suffix: str) -> str | None:
    if "\\" in port.name or "\0" in port.name or {"", ".."} & set(port.name.split("/")):
        return "the key would lead out of the archive when it is unpacked; give a plain one with F.npz:KEY"
    return None


FORMAT = Format(_inspect, _write, objection=_objection, keys=_keys)
