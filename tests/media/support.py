"""Photos, clips and sounds that the tests make, and runs of a pipeline that passes them on."""

import contextlib
import io
import json
import struct
import zlib
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from gpuflow.backends.cuda.decoding import nvjpeg
from gpuflow.cli.app import app
from gpuflow.data.images.metadata import PNG_SIGNATURE
from tests.support import buffer, write


def scene(height, width, seed=0):
    """Smooth colours with sharp edges among them."""
    random = np.random.default_rng(seed)
    smooth = Image.fromarray(random.integers(0, 256, (5, 7, 3), np.uint8)).resize((width, height), 3)
    pixels = np.array(smooth)
    pixels[height // 5 : height // 2, width // 3 : width // 2] = random.integers(0, 256, 3)
    return pixels


def photo(height, width, seed=0, mode="RGB", codec="JPEG", orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x112] = orientation
    Image.fromarray(scene(height, width, seed)).convert(mode).save(file := io.BytesIO(), codec, **options)
    return file.getvalue()


def filtered_png(height, width, bands, filters=5, missing=0):
    """Random bytes, with a random filter for each row."""
    random = np.random.default_rng(height)
    rows = random.integers(0, 256, (height, 1 + width * bands), np.uint8)
    rows[:, 0] = random.integers(0, filters, height)
    chunks = [
        b"IHDR" + struct.pack(">2I5B", width, height, 8, bands - 1, 0, 0, 0),
        b"IDAT" + zlib.compress(rows.tobytes()[: rows.size - missing]),
        b"IEND",
    ]
    return PNG_SIGNATURE + b"".join(
        (len(it) - 4).to_bytes(4) + it + zlib.crc32(it).to_bytes(4) for it in chunks
    )


def levels(backend):
    """How far nvJPEG's pixels may be from Pillow's."""
    return 0 if backend == "cpu" else 2 if nvjpeg.has_engines(0) else 3


def folder_of(files, name="in"):
    Path(name).mkdir()
    for file, data in files.items():
        Path(name, file).write_bytes(data)
    return name


def passing(shape, dtype="uint8", batch=None, fit=None, **keys):
    """A pipeline's file. It copies ``x`` to ``y``; with ``fit``, it also gives the original ``size``."""
    lead = [batch] if batch else []
    nodes = [buffer("x", [*lead, *shape], dtype, **keys), buffer("y", [*lead, *shape], dtype)]
    nodes.append({"copy": "pass", "from": "x", "to": "y"})
    outputs = ["y"]
    if fit:
        nodes[0]["fit"] = {"size": "size", **(fit if isinstance(fit, dict) else {"mode": fit})}
        nodes.insert(0, buffer("size", [*lead, 2], "int32"))
        outputs.append("size")
    if "count" in keys:
        nodes[-2]["count"] = keys["count"]
        nodes.insert(0, buffer(keys["count"], lead, "int32"))
    spec = {"version": 1, "batch": bool(batch), "inputs": ["x"], "outputs": outputs, "nodes": nodes}
    return write(Path.cwd(), spec)


def run(pipeline, *flags, backend="cpu"):
    """``gpuflow run`` in this process. Gives the summary."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        app(["run", str(pipeline), "--backend", backend, "--json", *map(str, flags)], standalone_mode=False)
    return json.loads(printed.getvalue())


def lines(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_bytes().splitlines()]


def moving(number, height=96, width=160):
    """No two of the first 400 are alike."""
    pixels = np.roll(scene(height, width), (number // 7, 3 * number), (0, 1))
    pixels[:16, :16], pixels[:16, 16:32] = 12 * (number % 20), 12 * (number // 20 % 20)
    return pixels


def clip(
    name,
    frames=100,
    codec="libx264",
    size=(96, 160),
    times=None,
    turn=None,
    colours=None,
    form="yuv420p",
    muxer=None,
    container=None,
    tags=None,
    **options,
):
    """25 frames a second, unless ``times`` gives milliseconds. ``colours`` are a matrix and a range.

    ``tags`` are further attributes of the encoder.
    """
    import av

    with av.open(name, "w", container, options=muxer or {}) as container:
        options = {"g": "25", "bf": "2", "sc_threshold": "0", **options}
        stream = container.add_stream(codec, 25, options, height=size[0], width=size[1], pix_fmt=form)
        unit = stream.codec_context.time_base = Fraction(1, 1000 if times else 25)
        if colours:
            stream.codec_context.colorspace, stream.codec_context.color_range = colours
        for key, value in (tags or {}).items():
            setattr(stream.codec_context, key, value)
        if turn:
            stream.set_display_rotation(*turn)
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(moving(number, *size), "rgb24").reformat(format=form)
            if colours:
                frame.colorspace, frame.color_range = colours
            frame.pts, frame.time_base = times[number] if times else number, unit
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return name


def film(name="film.mp4", **options):
    """As a camera encodes it."""
    return clip(name, 100, g="10", bf="0", **options)


def counting(batch=False, then=()):
    """A spec that reads the number of each `moving` frame from its pixels."""
    read = "n = round(x[..., 8, 8, 1] / 12).astype(int32) + 20 * round(x[..., 8, 24, 1] / 12).astype(int32)"
    frame = buffer("x", [*[4] * batch, 96, 160, 3], "uint8", fit="stretch")
    nodes = [frame, {"compute": "read", "do": read}, *then]
    return {"version": 1, "batch": batch, "inputs": ["x"], "outputs": ["n", "x"], "nodes": nodes}


def by_pyav(name):
    """The frames as RGB, and their times."""
    import av

    with av.open(name) as container:
        frames = list(container.decode(video=0))
        return np.stack([it.to_ndarray(format="rgb24") for it in frames]), [it.time for it in frames]


def remuxed(source, name, keep=slice(None)):
    """Some of its packets."""
    import av

    with av.open(source) as given, av.open(name, "w") as container:
        stream = container.add_stream_from_template(given.streams.video[0])
        for packet in [it for it in given.demux(video=0) if it.size][keep]:
            packet.stream = stream
            container.mux(packet)
    return name


def frames(source, *flags, shape=(96, 160, 3), backend="cpu", batch=4, fit="pad"):
    """The frames, their lines and the summary. Only ``pad`` leaves pixels as they are and gives a size."""
    places = "-i", f"x={source}", "-o", "y=y.npy", "-o", "size=y.jsonl"
    summary = run(passing(shape, batch=batch, fit=fit), *places, *flags, backend=backend)
    return np.load("y.npy"), lines("y.jsonl"), summary


def gap(got, expected):
    assert np.shape(got) == np.shape(expected)
    return np.abs(np.asarray(got, float) - expected).max()


def tone(length, rate, pitch=440):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(length) / rate)
