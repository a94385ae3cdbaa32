"""Pictures that Pillow decodes."""

from __future__ import annotations

import importlib
import io
import struct
from collections.abc import Callable
from typing import IO, Any, TypeVar

import numpy as np
from PIL import ExifTags, Image

from gpuflow.data.images import channels, metadata
from gpuflow.data.images.picture import HEIC_REMEDY, Picture, channels_of, check_pixels
from gpuflow.data.notices import notice_for_port
from gpuflow.errors import InputError
from gpuflow.ports import Port
from gpuflow.tensor import Array, DType, Shape

Result = TypeVar("Result")

#: What Pillow raises for a damaged file.
DAMAGE = (EOFError, LookupError, OSError, RuntimeError, SyntaxError, TypeError, ValueError, struct.error)
#: A file is opened as any of these, whatever its suffix, and as nothing else.
_PLUGINS = ("Jpeg", "Png", "Bmp", "Gif", "Ppm", "WebP", "Avif", "Tiff")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"heim", b"heis")
_SIXTEEN_BIT_LAYOUTS = (";16B", ";16L", ";16N")
#: What Pillow multiplies the levels of a PNG by, though not the transparent one.
_LEVEL_STEPS = {"1": 255, "L;2": 85, "L;4": 17}
#: A larger image is turned band by band.
_MOST_TURNED_PIXELS = 1 << 24
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(file: IO[bytes]) -> Image.Image:
    """As ``Image.open``, with gpuflow's limit on pixels in place of the one that the whole process shares."""
    file.seek(0)
    if not (start := file.read(16)):
        raise InputError("the image is damaged: its file is empty")
    if start[4:8] == b"ftyp" and start[8:12] in _HEIC_BRANDS:
        raise InputError(f"despite its name, it is HEIC. {HEIC_REMEDY}")
    if not (make := _plugin_for(start)):
        raise InputError("it is not an image, or its header is damaged")
    file.seek(0)
    image = make(file, "")
    check_pixels(image.height, image.width)
    return image


def starts_as_image(start: bytes) -> bool:
    return _plugin_for(start) is not None


def _plugin_for(start: bytes) -> Callable[[IO[bytes], str], Image.Image] | None:
    for plugin in _PLUGINS:
        importlib.import_module(f"PIL.{plugin}ImagePlugin")
        make, accepts = Image.OPEN[plugin.upper()]
        if accepts and (verdict := accepts(start)):
            if isinstance(verdict, str):
                raise InputError(f"{verdict}; install Pillow from its wheel")
            return make
    return None


def using(file: IO[bytes], use: Callable[[Image.Image], Result], port: Port, what: str) -> Result:
    """Pillow refuses a file whose metadata is odd or large, so after a failure it is tried without."""
    try:
        return use(open_image(file))
    except DAMAGE as error:
        file.seek(0)
        bare, exif = metadata.stripped(file.read())
        if len(bare) == file.tell():
            raise
        cause = str(error)
    image = open_image(io.BytesIO(bare))
    image.info["exif"] = exif
    result = use(image)
    notice_for_port(port, "metadata", f"{what} has metadata that cannot be read, and is ignored ({cause})")
    return result


def upright_size(image: Image.Image, port: Port, what: str) -> tuple[int, int]:
    """Height and width as the image is meant to be seen."""
    if image.format == "PNG" and not port.fit and image.size == port.shape[:2] != image.size[::-1]:
        _load(image)  # it fits only if it is turned, and a PNG may say so after its pixels
    return image.size if orientation_of(image, port, what) > 4 else image.size[::-1]


def decode(image: Image.Image, port: Port, what: str, orientation: int | None = None) -> Picture:
    """``image`` is loaded, and otherwise left as it is. How its file stores it is known only until then."""
    tiles: list[Any] = list(getattr(image, "tile", None) or ())
    _check_depth(image, tiles, port, what)
    convert = _converter(image, tiles, port, what)
    _load(image)
    if isinstance(image.info.get("transparency"), str):
        raise ValueError("a text chunk is named 'transparency'")
    orientation, (width, height) = orientation or orientation_of(image, port, what), image.size
    shape = (width, height) if orientation > 4 else (height, width)

    def turned(part: Image.Image) -> Image.Image:
        # ImageOps.exif_transpose also rewrites the other tags, and fails on odd ones.
        return part.transpose(_TURNS[orientation]) if orientation > 1 else part

    def rows(start: int, stop: int) -> Array:
        if orientation in (3, 4, 7, 8):
            start, stop = shape[0] - stop, shape[0] - start
        box = (start, 0, stop, height) if orientation > 4 else (0, start, width, stop)
        return convert(lambda whole: turned(whole if stop - start == shape[0] else whole.crop(box)))

    as_wanted = image.mode.removesuffix("X") == channels.mode_of(port) != "RGBA"
    copies_little = orientation == 1 or height * width <= _MOST_TURNED_PIXELS
    direct = as_wanted and copies_little and "transparency" not in image.info
    return Picture((*shape, *channels_of(port)), rows, (lambda: turned(image)) if direct else None)


def form_of(image: Any) -> tuple[Shape, DType]:
    """The axes after height and width, and the dtype, that hold all of an image that is not loaded."""
    grey, deep = Image.getmodebase(image.mode) == "L", image.mode.startswith("I") or _is_deep(image.tile)
    axes = (4,) if image.has_transparency_data else () if grey else (3,)
    return axes, np.dtype(np.float32 if image.mode == "F" else np.uint16 if deep else np.uint8)


def _load(image: Any) -> None:
    """Pillow does not say if a PNG's rows end early, so a mark is put where the last pixel goes."""
    if image.format != "PNG" or not image.tile or image.tell():
        image.load()
        return
    file = image.fp
    # That pixel may have the colour of one mark, but not of two.
    if _keeps_mark(image, 101) and _keeps_mark(open_image(file), 0):
        raise ValueError("its rows end early")


def _keeps_mark(png: Any, level: int) -> bool:
    x, y = png.width - 1, png.height - 1
    if png.info.get("interlace"):  # its last pass has the odd rows, and the one before the odd columns
        x, y = (x, y - 1 | 1) if y else (x and x - 1 | 1, y)
    canvas = Image.new(png.mode, png.size, None)
    canvas.putpixel((x, y), (level,) * bands if (bands := len(png.getbands())) > 1 else level)
    png.im, mark = canvas.im, canvas.getpixel((x, y))
    return bool(png.getpixel((x, y)) == mark)


def _converter(
    image: Image.Image, tiles: list[Any], port: Port, what: str
) -> Callable[[Callable[[Image.Image], Image.Image]], Array]:
    """Makes the port's channels of a band. Its argument cuts that band from an image."""
    key, layout = image.info.get("transparency"), tiles[0].args if tiles else None
    if image.mode.startswith(("I", "F")):
        sixteen = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
        dtype = np.uint16 if sixteen else np.int32 if image.mode == "I" else np.float32
        return lambda band: _keyed(np.asarray(band(image)).astype(dtype), key, port, what)
    if key is not None and layout in _LEVEL_STEPS:
        return lambda band: _keyed(band(image).convert("L"), min(key * _LEVEL_STEPS[layout], 255), port, what)
    if key is not None and layout == "RGB;16B":
        low = _low_bytes(image)
        return lambda band: _keyed(
            np.asarray(band(image), np.uint16) << 8 | np.asarray(band(low)), key, port, what
        )
    return lambda band: channels.from_image(band(image), port, what)


def _keyed(pixels: Any, key: Any, port: Port, what: str) -> Array:
    """Grey or RGB, in which the value ``key`` is transparent."""
    samples = np.atleast_3d(pixels)
    grey = samples.shape[2] == 1
    if key is None:
        return channels.from_samples(samples, "L" if grey else "RGB", port, what)
    alpha = (samples != key).any(axis=2) * samples.dtype.type(np.iinfo(samples.dtype).max)
    return channels.from_samples(np.dstack([samples, alpha]), "LA" if grey else "RGBA", port, what)


def _low_bytes(png: Any) -> Image.Image:
    """Pillow keeps the upper byte of 16-bit colour, so told of the other byte order it gives the lower."""
    png.fp.seek(0)
    pixels = b"".join(chunk[8:-4] for kind, chunk in metadata.png_chunks(png.fp.read()) if kind == b"IDAT")
    return Image.frombytes("RGB", png.size, pixels, "zip", "RGB;16L", png.info.get("interlace", 0))


def orientation_of(image: Image.Image, port: Port, what: str) -> int:
    try:
        # A PNG's own getexif would decode every pixel.
        found = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except DAMAGE:
        notice_for_port(port, "exif", f"{what} has damaged EXIF, so it is taken to be upright")
        return 1
    return int(found) if found and found in _TURNS else 1


def _is_deep(tiles: list[Any]) -> bool:
    if any(tile[0].startswith("ppm") and tile.args[-1] == 0xFFFF for tile in tiles):
        return True
    return any(name in str(tile.args) for tile in tiles[:1] for name in _SIXTEEN_BIT_LAYOUTS)


def _check_depth(image: Image.Image, tiles: list[Any], port: Port, what: str) -> None:
    for tile in tiles:
        if (
            tile[0].startswith("ppm")
            and isinstance(most := tile.args[-1], int)
            and most not in (0xFF, 0xFFFF)
        ):
            full = 0xFFFF if image.mode == "I" else 0xFF
            notice_for_port(port, "scale", f"{what} runs from 0 to {most}, and is scaled to run to {full}")
    if _is_deep(tiles) and not image.mode.startswith(("I", "F")):
        if port.dtype != np.uint8:
            raise InputError(
                f"{what} is a 16-bit image with several channels, of which only 8 bits can be decoded; "
                "save it as TIFF or .npy, or make the buffer uint8"
            )
        channels.report_depth(port, what)
