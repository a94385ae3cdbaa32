"""nvJPEG's batched decoder."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from gpuflow.backends.cuda.decoding.jobs import Raster
from gpuflow.driver import device
from gpuflow.driver.api import call, cu
from gpuflow.errors import RunError, UsageError
from gpuflow.kernels import toolkit
from gpuflow.tensor import Array

#: The back ends, the best first: the JPEG engines that some GPUs have, and CUDA kernels.
#: nvJPEG's default back end would leave the Huffman codes to one thread of the CPU.
HARDWARE, KERNELS = 3, 2
BACKENDS = (HARDWARE, KERNELS)
#: Without it, colours are up to 62 levels from libjpeg's.
_INTERPOLATE_CHROMA = 1 << 5
_INTERLEAVED_RGB = 5
#: One call with files this large keeps the engines busy, and two with smaller ones. More slow each other.
_LARGE_FILE_BYTES = 128 << 10
#: The kernels leave the Huffman codes of a batch of no more files to the thread that calls. Given one file
#: at a time, they decode them on the GPU, which is the quicker for a large one.
_FEW_FILES = 50
_creating = threading.Lock()


@functools.cache
def library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    older = device.needs_cuda_12()
    try:
        path = (older and toolkit.library_12("nvjpeg/lib/libnvjpeg.so.12")) or load_nvidia_dynamic_lib(
            "nvjpeg"
        ).abs_path
        return ctypes.CDLL(str(path))
    except (OSError, RuntimeError):
        raise UsageError(f"nvJPEG is missing: pip install 'gpuflow[cu{12 if older else 13}]'") from None


@functools.cache
def _handle(ordinal: int, backends: Sequence[int]) -> tuple[c_void_p, int]:
    """With its back end. Like the context, it lasts as long as the process."""
    handle = c_void_p()
    with device.context(ordinal):
        for backend in backends:
            if not (
                status := library().nvjpegCreateEx(backend, None, None, _INTERPOLATE_CHROMA, byref(handle))
            ):
                return handle, backend
    raise UsageError(f"nvJPEG does not start on {device.device(ordinal).name} (status {status})")


def has_engines(ordinal: int) -> bool:
    return _handle(ordinal, BACKENDS)[1] == HARDWARE


@functools.cache
def _locks(ordinal: int) -> tuple[threading.RLock, Iterator[threading.RLock]]:
    """For calls with large files; and two for the others to take in turns."""
    first, second = threading.RLock(), threading.RLock()
    return first, itertools.cycle((first, second))


def describe() -> str:
    parts = c_int(), c_int()
    means = "JPEG engines" if has_engines(0) else "CUDA kernels"
    for which, part in enumerate(parts):
        library().nvjpegGetProperty(which, byref(part))
    return f"{parts[0].value}.{parts[1].value}, with {means}"


class BatchDecoder:
    """For one thread at a time, within the GPU's context."""

    def __init__(self, ordinal: int) -> None:
        with _creating:
            self._library, (self._handle, self._backend) = library(), _handle(ordinal, BACKENDS)
            self._alone, self._in_pairs = _locks(ordinal)
        self._cleanup, self._batch = contextlib.ExitStack(), 0
        self._state = self._create("JpegState")

    def is_serial(self, count: int) -> bool:
        """Whether so many files would be decoded one after another."""
        return self._backend == KERNELS and count <= _FEW_FILES

    def decode(self, files: Sequence[tuple[int, int]], rasters: Sequence[Raster], stream: Any) -> bool:
        """Queues files, each an address and a length. False if it refuses any, and then none counts."""
        addresses, lengths = np.array(files, np.uint64).T.copy()
        # Each is an nvjpegImage_t: four planes, then their pitches.
        images = np.zeros((len(files), 2, 4), np.uint64)
        images[:, :, 0] = [(raster.address, raster.pitch) for raster in rasters]
        large = lengths.mean() > _LARGE_FILE_BYTES
        if large and self.is_serial(len(files)):
            return all(
                self._decode_one(*file, image, stream) for file, image in zip(files, images, strict=True)
            )
        nvjpeg, both, count = self._library, (self._handle, self._state), len(files)
        ready, self._batch = self._batch == count, 0
        if not ready and nvjpeg.nvjpegDecodeBatchedInitialize(*both, count, 1, _INTERLEAVED_RGB):
            return False
        tables = (c_void_p(table.ctypes.data) for table in (addresses, lengths, images))
        turn = self._alone if large else next(self._in_pairs)
        with turn if self._backend == HARDWARE else contextlib.nullcontext():
            if nvjpeg.nvjpegDecodeBatched(*both, *tables, c_void_p(int(stream))):
                return False
        self._batch = count
        return True

    def close(self) -> None:
        self._cleanup.close()

    def _decode_one(self, address: int, length: int, image: Array, stream: Any) -> bool:
        nvjpeg, (decoder, state, parsed, settings) = self._library, self._for_one
        if nvjpeg.nvjpegJpegStreamParse(self._handle, c_void_p(address), c_size_t(length), 0, 0, parsed):
            return False
        places = c_void_p(image.ctypes.data), settings, c_void_p(int(stream))
        status = nvjpeg.nvjpegDecodeJpeg(self._handle, decoder, state, parsed, *places)
        call(cu.cuStreamSynchronize, stream)  # until then, its pinned memory is in use
        return not status

    @functools.cached_property
    def _for_one(self) -> tuple[c_void_p, ...]:
        nvjpeg, decoder = self._library, self._create("Decoder", KERNELS)
        pinned, memory = self._create("BufferPinned", None), self._create("BufferDevice", None)
        state, settings = (
            self._create("DecoderState", decoder, like="JpegState"),
            self._create("DecodeParams"),
        )
        _check(nvjpeg.nvjpegStateAttachPinnedBuffer(state, pinned))
        _check(nvjpeg.nvjpegStateAttachDeviceBuffer(state, memory))
        _check(nvjpeg.nvjpegDecodeParamsSetOutputFormat(settings, _INTERLEAVED_RGB))
        return decoder, state, self._create("JpegStream"), settings

    def _create(self, kind: str, *arguments: object, like: str = "") -> c_void_p:
        """One of nvJPEG's objects, which lasts until `close`."""
        _check(self._library[f"nvjpeg{kind}Create"](self._handle, *arguments, byref(made := c_void_p())))
        self._cleanup.callback(self._library[f"nvjpeg{like or kind}Destroy"], made)
        return made


def _check(status: int) -> None:
    if status:
        raise RunError(f"nvJPEG cannot start a decoder (status {status}); --decode cpu needs none")
