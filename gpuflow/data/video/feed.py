"""Video that arrives: from a URL, or through a FIFO. It is opened once, and read by a thread of its own."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import select
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpuflow.data import media, registry
from gpuflow.errors import InputError, UsageError, redacted
from gpuflow.ports import Port, is_for_sound, is_image_shape

URL = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
#: By scheme, all that FFmpeg may use for it. So no redirection leads to a file.
_PROTOCOLS = {
    **dict.fromkeys(("http", "https"), "http,https,tcp,tls"),
    **dict.fromkeys(("rtsp", "rtsps"), "rtsp,rtsps,rtp,udp,tcp,tls"),
    "udp": "udp",
}
_CAMERAS = ("rtsp", "rtsps", "udp")
#: Their frames have no times, and FFmpeg makes some up.
UNTIMED = ("mpjpeg", "mjpeg", "h264", "hevc", "jpeg_pipe")
_FORMATS = ",".join((media.CONTAINERS, *UNTIMED, "rtsp,yuv4mpegpipe,nut,ivf"))
#: A connection that is silent for so long is lost.
_SILENT_SECONDS, _SILENT_CAMERA_SECONDS = 10.0, 5.0
_LOOPBACK = re.compile(r"udp://@?(127(?:\.\d+){3}|localhost):", re.IGNORECASE)


class Silence(InputError):
    """Nothing has come."""


class Feed(NamedTuple):
    address: str
    #: Empty for a FIFO.
    scheme: str

    @classmethod
    def of(cls, source: str, port: Port) -> Feed | None:
        """None for any other source."""
        takes_frames = is_image_shape(port.shape) and not (is_for_sound(port) or port.tokenizer)
        if not (found := URL.match(source)):
            path = Path(os.path.expanduser(source))
            is_video = registry.suffix_of(path) not in registry.suffixes_of("array", "table", "audio")
            return (
                cls(str(path), "")
                if takes_frames and is_video and os.path.exists(path) and path.is_fifo()
                else None
            )
        if (scheme := found[1].lower()) not in _PROTOCOLS:
            raise UsageError(f"{scheme}:// is not read; a URL is of video, by {', '.join(_PROTOCOLS)}")
        if not takes_frames:
            raise UsageError(
                f"a URL gives the frames of a video, and '{port.name}' is no image; download the file"
            )
        host, rest = re.split(r"([/?#].*|$)", source[found.end() :], maxsplit=1)[:2]
        if ":" in host.rpartition("@")[2] and "@" in rest:  # FFmpeg would call the user's name as a host
            raise UsageError(
                "in a URL's password, write / as %2F, ? as %3F and # as %23; behind its host, @ as %40"
            )
        return cls(scheme + source[len(scheme) :], scheme)

    @property
    def shown(self) -> str:
        return redacted(self.address.replace(" ", "%20")) if self.scheme else self.address

    @property
    def is_camera(self) -> bool:
        return self.scheme in _CAMERAS

    @contextlib.contextmanager
    def opened(self, stopped: threading.Event, is_live: bool) -> Iterator[Any]:
        """Gives the video stream. FFmpeg's own errors have the password, so only their cause is passed on."""
        av, options = media.pyav(), {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
        patience = _SILENT_CAMERA_SECONDS if is_live else _SILENT_SECONDS
        if self.scheme:
            options |= self._network_options()
        if is_live:  # else it holds the first frames back, to learn their rate
            options |= {
                "fpsprobesize": "0",
                "analyzeduration": "2000000" if self.scheme == "udp" else "500000",
            }
        with contextlib.ExitStack() as stack:
            source = (
                self.address
                if self.scheme
                else stack.enter_context(contextlib.closing(_Fifo(self.address, stopped)))
            )
            try:
                container = media.container(source, options, timeout=patience if self.scheme else None)
            except (av.ExitError, av.TimeoutError):
                raise Silence(f"nothing has come for {patience:g} s") from None
            except (av.InvalidDataError, av.ArgumentError, av.EOFError, av.ProtocolNotFoundError):
                raise InputError(
                    "it gives no video that can be read as it comes; playlists are not followed"
                ) from None
            except av.FFmpegError as error:
                is_tls = error.errno == errno.EIO and self.scheme in ("https", "rtsps")
                hint = (
                    "; its certificate may be for another name, or from an authority that SSL_CERT_FILE lacks"
                )
                raise InputError(f"it cannot be opened ({error.strerror}){hint * is_tls}") from None
            yield media.main_stream(stack.enter_context(container), "video")

    def _network_options(self) -> dict[str, str]:
        import ssl

        options = {"protocol_whitelist": _PROTOCOLS[self.scheme], "rtsp_transport": "tcp", "tls_verify": "1"}
        options |= {"allowed_media_types": "video", "overrun_nonfatal": "1", "buffer_size": str(8 << 20)}
        if authorities := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = authorities
        if own := _LOOPBACK.match(self.address):  # else FFmpeg listens on every address
            options["localaddr"] = own[1]
        return options


class _Fifo:
    """It waits for a writer, but not once ``stopped`` is set."""

    def __init__(self, path: str, stopped: threading.Event) -> None:
        self._stopped, self._poll = stopped, select.poll()
        try:
            self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise InputError(f"it cannot be opened ({error.strerror})") from None
        self._poll.register(self._descriptor, select.POLLIN)

    def read(self, nbytes: int) -> bytes:
        while not self._stopped.is_set():
            if self._poll.poll(100):
                with contextlib.suppress(BlockingIOError):
                    return os.read(self._descriptor, nbytes)
        return b""

    def close(self) -> None:
        os.close(self._descriptor)
