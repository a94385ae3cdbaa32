"""A camera on loopback, through mediamtx; and how late ``watch`` is with its frames."""

from __future__ import annotations

import contextlib
import itertools
import json
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import files
from benchmarks.servers import free_port

PASSWORD = "s3cret"
SECONDS = 20


@contextlib.contextmanager
def relay(folder: Path, port: int) -> Iterator[str]:
    """Gives the URL of its one stream, which has a password."""
    user = {"user": "viewer", "pass": PASSWORD, "permissions": [{"action": it} for it in ("publish", "read")]}
    settings = {"rtspAddress": f"127.0.0.1:{port}", "rtspTransports": ["tcp"], "authInternalUsers": [user]}
    settings |= dict.fromkeys(("rtmp", "hls", "webrtc", "srt"), False) | {"paths": {"door": None}}
    (path := folder / "mediamtx.yml").write_text(json.dumps(settings))
    with subprocess.Popen(["mediamtx", path], stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            yield f"rtsp://viewer:{PASSWORD}@127.0.0.1:{port}/door"
        finally:
            process.kill()


@contextlib.contextmanager
def sending(clip: Path | str, url: str, rate: int, form: str = "rtsp") -> Iterator[list[float]]:
    """Sends a clip with no B-frames over and over, at that rate. Gives the time at which each frame left."""
    import av

    sent: list[float] = []
    stopped, unit = threading.Event(), Fraction(1, rate)
    options = {"rtsp_transport": "tcp"} if form == "rtsp" else {"flush_packets": "1"}

    def send(packets: list[Any], container: Any, stream: Any) -> None:
        start = time.perf_counter()
        with contextlib.suppress(av.FFmpegError, OSError), container:
            for number, old in enumerate(itertools.cycle(packets)):
                if stopped.wait(start + number / rate - time.perf_counter()):
                    return
                packet = av.Packet(bytes(old))
                packet.stream, packet.time_base, packet.is_keyframe = stream, unit, old.is_keyframe
                packet.pts = packet.dts = number
                sent.append(time.perf_counter())
                container.mux(packet)

    with av.open(str(clip)) as given:
        container = av.open(url, "w", form, options=options)
        stream = container.add_stream_from_template(given.streams.video[0])
        container.start_encoding()
        packets = [it for it in given.demux(video=0) if it.size]
        (thread := threading.Thread(target=send, args=(packets, container, stream))).start()
        try:
            yield sent
        finally:
            stopped.set()
            thread.join()


def watch() -> Iterator[str]:
    """The clip pans, so every frame goes through both models."""
    command = [sys.executable, "-m", "gpuflow", "run", files.PIPELINES / "watch/pipeline.yaml", "--json"]
    with files.scratch() as root, relay(root, free_port()) as url:
        files.clip(clip := root / "pan.mp4", 60, bf="0")
        with (
            sending(clip, url, files.RATE) as sent,
            subprocess.Popen(
                [*command, "-i", url, "-o", "-.jsonl"],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            ) as run,
        ):
            lines = [
                (json.loads(it), time.perf_counter())
                for it in itertools.islice(run.stdout, SECONDS * files.RATE)
            ]
            run.terminate()  # a shell's background jobs ignore SIGINT
            said = run.communicate()[1]
    assert run.returncode == 0, said
    summary = json.loads(said[said.index("{\n") :])
    numbers, times = np.array([(it["frame"], at) for it, at in lines]).T
    # It has begun at a keyframe: the last that lets each line come after its frame.
    starts = range(0, len(sent) - int(numbers[-1]), files.KEYFRAMES)
    delays = [1000 * (times - np.array(sent)[start + numbers.astype(int)]) for start in starts]
    late = [it for it in delays if it.min() > 0][-1]
    settled = int(np.argmax(late < 100))
    moved, usual = sum(it["moved"] for it, _ in lines), late[settled:]
    yield f"`watch` on a 1080p camera at {files.RATE} frames a second: {moved} of {len(lines)} had motion."
    yield f"Dropped: {summary['dropped']}. Decoded: {summary['decoded']}."
    yield f"From sending to the line: {late[0]:.0f} ms for the first frame."
    yield f"From frame {settled} on: {np.median(usual):.1f} ms in the median, and {usual.max():.1f} at most."
