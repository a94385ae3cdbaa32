"""How a clip asks for its frames to be shown: cropped, with pixels of some shape, and turned."""

from __future__ import annotations

import re
import struct
import threading
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpuflow.data import media
from gpuflow.ports import Port

#: The pixels to leave out at the left, top, right and bottom.
Crop: TypeAlias = tuple[int, int, int, int]

#: EXIF's orientations, by the signs of a display matrix's a, b, c and d.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4, (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8,
}  # fmt: skip
_logging = threading.Lock()


class View(NamedTuple):
    crop: Crop
    #: A stored pixel's width over its height.
    aspect: float
    orientation: int

    def size(self, frame: Any, aspect: float = 1.0) -> tuple[int, int]:
        """Height and width, cropped and upright."""
        left, top, right, bottom = self.crop
        size = frame.height - top - bottom, max(1, round((frame.width - left - right) * aspect))
        return size[::-1] if self.orientation > 4 else size

    def shown(self, frame: Any, port: Port) -> tuple[int, int] | None:
        """Its size in square pixels, if they are not that already and the port resizes them."""
        return None if self.aspect == 1 or port.fit in (None, "pad") else self.size(frame, self.aspect)

    def aspect_in(self, frame: Any, port: Port) -> float:
        """That of the port's pixels. A stretch that scales both axes alike leaves it as it was."""
        if self.shown(frame, port):
            height, width = self.size(frame)
            if port.fit != "stretch" or height * port.shape[1] != width * port.shape[0]:
                return 1.0
        return 1 / self.aspect if self.orientation > 4 else self.aspect


def orientation_of(frame: Any) -> int:
    """The nearest to the turn that the clip asks for."""
    if (found := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    matrix = np.frombuffer(found, np.int32)[[0, 1, 3, 4]].astype(float)
    kept = [1, 0, 0, 1] if abs(matrix[0]) >= abs(matrix[1]) else [0, 1, 1, 0]
    a, b, c, d = map(int, np.sign(matrix) * kept)
    return _ORIENTATIONS.get((a, b, c, d), 1)


def crop_of(stream: Any) -> Crop:
    """The container's. The decoder applies the codec's own."""
    left = top = right = bottom = 0
    if hasattr(stream.codec_context, "coded_side_data"):
        if found := stream.codec_context.coded_side_data.get("frame_cropping"):
            top, bottom, left, right = struct.unpack_from("<4I", found)
    elif stream.container.format.name.startswith(("mov", "matroska")):
        streams = _description(stream.container).split("\n  Stream #0:")
        if found := re.search(
            r"(?mi)^ {6}Frame cropping: (\d+)/(\d+)/(\d+)/(\d+)", streams[stream.index + 1]
        ):
            left, right, top, bottom = map(int, found.groups())
    return left, top, right, bottom


def _description(container: Any) -> str:
    """Only here does PyAV 18 tell of a stream's side data. It comes by way of the log."""
    log = media.pyav().logging
    with _logging:
        level = log.get_level()
        log.set_level(log.INFO)
        try:
            return str(container.dumps_format())
        finally:
            log.set_level(level)
