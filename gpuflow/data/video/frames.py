"""From the frames that PyAV decodes to a port's values."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpuflow.data import media
from gpuflow.data.convert import conform_image
from gpuflow.data.notices import notice_for_port
from gpuflow.data.values import Loaded
from gpuflow.errors import InputError
from gpuflow.ports import Port, subject

#: EXIF's orientations, by the signs of a display matrix's a, b, c and d.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4, (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8,
}  # fmt: skip


def orientation_of(frame: Any) -> int:
    """The nearest to the turn that the clip asks for."""
    if (found := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    matrix = np.frombuffer(found, np.int32)[[0, 1, 3, 4]].astype(float)
    kept = [1, 0, 0, 1] if abs(matrix[0]) >= abs(matrix[1]) else [0, 1, 1, 0]
    a, b, c, d = map(int, np.sign(matrix) * kept)
    return _ORIENTATIONS.get((a, b, c, d), 1)


class FrameMaker:
    """Decodes on the CPU. Each thread that decodes a part of a clip has its own, from `for_session`."""

    on_gpu = False

    def __init__(self, port: Port) -> None:
        self.port = port
        self._reformatter = media.pyav().video.reformatter.VideoReformatter()

    def suits(self, stream: Any) -> bool:
        return True

    def for_session(self) -> FrameMaker:
        return FrameMaker(self.port)

    def open(self, path: Path) -> contextlib.AbstractContextManager[Any]:
        """Gives the video stream."""
        return media.opened(path, "video")

    def make(self, frames: Sequence[Any], orientation: int) -> list[Loaded]:
        return [self._make(frame, orientation) for frame in frames]

    def _make(self, frame: Any, orientation: int) -> Loaded:
        from PIL import Image

        from gpuflow.data.images import pillow

        port, what = self.port, subject(self.port)
        if any(component.bits > 8 for component in frame.format.components):
            notice_for_port(port, "depth", f"{what} has deeper samples than the 8 bits that are kept")
        (plane,) = self._reformatter.reformat(frame, format="rgb0", threads=1).planes
        image = Image.frombuffer(
            "RGBX", (plane.width, plane.height), plane, "raw", "RGBX", plane.line_size, 1
        )
        try:
            return conform_image(pillow.decode(image, port, what, orientation), port, what)
        except InputError as error:
            return error.bare()
