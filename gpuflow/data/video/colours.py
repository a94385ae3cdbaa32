"""From a frame's own colours to the RGB of an ordinary screen."""

from __future__ import annotations

import functools
import threading
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from gpuflow.data import media
from gpuflow.data.notices import notice_for_port
from gpuflow.errors import InputError
from gpuflow.ports import Port, subject

if TYPE_CHECKING:
    from PIL.Image import Image

#: FFmpeg's numbers, which are those of H.273: for matrices, for a range, and for PQ and HLG.
BT709, UNNAMED, _RESERVED, _YCGCO, _BT2020 = 1, 2, 3, 8, 9
FULL_RANGE = 2
HDR_TRANSFERS = (16, 18)
#: The matrices that FFmpeg cannot undo.
_REFUSED = {
    10: "BT.2020 with constant luminance",
    11: "SMPTE 2085",
    12: "a matrix that is derived from its primaries",
    13: "a matrix that is derived from its primaries",
    14: "ICtCp",
    15: "Dolby Vision's IPT",
    16: "YCgCo-R",
    17: "YCgCo-R",
}
_choosing = threading.Lock()


class Colours:
    """For one thread at a time."""

    def __init__(self, port: Port) -> None:
        self._port, self._reformatter = port, media.pyav().video.reformatter.VideoReformatter()

    def image(self, frame: Any) -> Image:
        from PIL import Image

        port, form = self._port, frame.format
        if frame.colorspace == _RESERVED:
            frame.colorspace = UNNAMED
        if frame.colorspace in _REFUSED and not form.is_rgb:
            raise InputError(
                f"its colours are coded as {_REFUSED[frame.colorspace]}, which FFmpeg cannot convert to RGB"
            )
        alpha = form.has_palette or any(component.is_alpha for component in form.components)
        mode, layout = ("RGBA", "rgba") if alpha else ("RGBX", "rgb0")
        if frame.color_trc in HDR_TRANSFERS:
            notice_for_port(port, "hdr", f"{subject(port)} is HDR, and is tone-mapped to 8 bits of BT.709")
            frame = self._tone_mapped(frame, layout)
        else:
            if any(component.bits > 8 for component in form.components):
                notice_for_port(
                    port, "depth", f"{subject(port)} has deeper samples than the 8 bits that are kept"
                )
            if frame.colorspace == _YCGCO and not form.is_rgb:
                frame = self._from_ycgco(frame)
            frame = self._reformatter.reformat(frame, format=layout, threads=1)
        (plane,) = frame.planes
        return Image.frombuffer(mode, (plane.width, plane.height), plane, "raw", mode, plane.line_size, 1)

    def _tone_mapped(self, frame: Any, layout: str) -> Any:
        if frame.color_primaries == UNNAMED:
            frame.color_primaries = _BT2020
        if frame.colorspace == UNNAMED and not frame.format.is_rgb:
            frame.colorspace = _BT2020
        if frame.colorspace == _YCGCO and not frame.format.is_rgb:
            raise InputError("it is HDR in YCgCo, which FFmpeg cannot convert to RGB")
        kind = frame.width, frame.height, frame.format.name, frame.color_trc, frame.color_primaries
        frame = _without_side_data(frame)
        with _choosing:
            reformatter, turn = _tone_mapper(*kind, frame.colorspace, frame.color_range)
        with turn:
            return reformatter.reformat(frame, format=layout, dst_color_trc=BT709, dst_color_primaries=BT709)

    def _from_ycgco(self, frame: Any) -> Any:
        """FFmpeg only brings the planes to one size and depth, and so must not know what they hold."""
        frame.colorspace, full = BT709, frame.color_range == FULL_RANGE
        planes = self._reformatter.reformat(
            frame, format="yuva444p", dst_color_range=1 + full, threads=1
        ).planes
        y, green, orange, alpha = (
            np.frombuffer(it, np.uint8).reshape(it.height, -1)[:, : it.width].astype(np.float32)
            for it in planes
        )
        green, orange = green - 128, orange - 128
        colours = np.dstack([y - green + orange, y + green, y - green - orange])
        pixels = np.dstack([colours if full else (colours - 16) * (255 / 219), alpha])
        return media.pyav().VideoFrame.from_ndarray(pixels.round().clip(0, 255).astype(np.uint8), "rgba")


def _without_side_data(frame: Any) -> Any:
    """Told of the mastering display, FFmpeg dims all until that fits. H.264 tells it only at keyframes."""
    graph = media.pyav().filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    graph.link_nodes(source, graph.add("sidedata", "delete"), graph.add("buffersink")).configure()
    graph.push(frame)
    return graph.pull()


@functools.lru_cache(8)
def _tone_mapper(*kind: object) -> tuple[Any, threading.Lock]:
    """Its table takes seconds to make, so decoders and clips share it. It works on all the cores."""
    return media.pyav().video.reformatter.VideoReformatter(), threading.Lock()


def report_guess(frame: Any, port: Port) -> None:
    """Where players would guess another matrix than FFmpeg does."""
    if frame.colorspace not in (UNNAMED, _RESERVED) or frame.color_trc in HDR_TRANSFERS:
        return
    form, (short, long) = frame.sw_format or frame.format, sorted((frame.height, frame.width))
    if (short >= 720 or long >= 1280) and not form.is_rgb and len(form.components) >= 3:
        message = f"{subject(port)} is an HD clip that names no colour matrix; it is taken to be BT.601"
        notice_for_port(port, "matrix", f"{message}, as in FFmpeg, though many players take BT.709")
