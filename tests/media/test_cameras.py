"""Video from a URL or a FIFO: whole, or live."""

import contextlib
import http.server
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import gpuflow
from benchmarks.camera import PASSWORD, relay, sending
from benchmarks.servers import free_port
from gpuflow.data.video import camera
from gpuflow.errors import redacted
from tests.media.support import by_pyav, clip, counting, film, lines
from tests.support import ROOT, command, hearing_ctrl_c, visible, write

pytest.importorskip("av")
needs_relay = pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs mediamtx")
RATE = 50


def watched(url, backend="cpu", spec=None, to="n=seen.jsonl", **flags):
    summary = gpuflow.load(spec or counting()).process(url, to, backend=backend, **flags)
    return summary, lines("seen.jsonl")


def assert_numbered_rightly(seen):
    assert len({(it["n"] - it["frame"]) % 100 for it in seen}) == 1
    assert [it["item"] for it in seen] == list(range(len(seen)))


@contextlib.contextmanager
def serving(answer):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with contextlib.suppress(OSError):
                answer(self)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://viewer:{PASSWORD}@127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def giving(data, stated=None):
    def answer(request):
        request.send_response(200)
        request.send_header("Content-Length", stated or len(data))
        request.end_headers()
        request.wfile.write(data)

    return answer


def until(condition):
    due = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < due
        time.sleep(0.02)


@pytest.mark.parametrize("name", ["a.ts", "a.mkv", "a.flv", "a.avi"])
def test_a_url_and_a_fifo_give_what_the_file_gives(name):
    data = Path(clip(name, 40)).read_bytes()
    expected = [it | {"source": ""} for it in watched(name, every=3)[1]]
    with serving(giving(data)) as site:
        summary, seen = watched(f"{site}/v?size=big&password={PASSWORD}", every=3)
    assert [it | {"source": ""} for it in seen] == expected
    assert PASSWORD not in json.dumps([summary, seen]) and "size=big" in seen[0]["source"]
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=(data,), daemon=True).start()
    assert [it | {"source": ""} for it in watched("pipe", every=3)[1]] == expected


@pytest.mark.parametrize("name", ["a.ts", "a.mkv", "a.flv"])
def test_a_download_that_breaks_off_is_an_error(name):
    data = Path(clip(name)).read_bytes()
    answer = giving(data[: len(data) // 376 * 188], len(data))
    with serving(answer) as site, pytest.raises(gpuflow.InputError, match=r"viewer:\*\*\*@.*truncated"):
        watched(site)


def test_an_mp4_with_its_index_at_the_end_is_named_as_such():
    data = Path(clip("a.mp4", 60, size=(360, 640), qp="0")).read_bytes()
    with serving(giving(data)) as site, pytest.raises(gpuflow.InputError, match="faststart"):
        watched(site)


def test_a_url_leads_to_no_file():
    path = Path(clip("secret.ts", 10)).absolute()

    def redirect(request):
        request.send_response(302)
        request.send_header("Location", path.as_uri())
        request.end_headers()

    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{path.as_uri()}\n#EXT-X-ENDLIST\n".encode()
    for answer in (redirect, giving(playlist)):
        with serving(answer) as site, pytest.raises(gpuflow.InputError, match="gives no video"):
            watched(f"{site}/a.m3u8")


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("rtsp://a:{}@127.0.0.1:{}/door", {}, "Connection refused"),
        ("rtsp://a:p@ss {}@127.0.0.1:{}/door?a=b", {}, "cannot be opened"),
        ("rtsp://127.0.0.1:9/{}@127.0.0.1:{}/door", {}, "write / as %2F"),
        ("ftp://a:{}@127.0.0.1:{}/a.mp4", {}, "ftp:// is not read"),
        ("rtsp://a:{}@127.0.0.1:{}/door", {"resume": True}, "--resume cannot"),
        ("a.mp4", {"live": True}, "--live is for"),
    ],
)
def test_what_cannot_be_watched_is_refused_without_its_password(source, flags, message):
    with pytest.raises(gpuflow.GpuflowError, match=message) as caught:
        watched(source.format(PASSWORD, free_port()), **flags)
    assert PASSWORD not in f"{caught.value} {caught.value.message}"
    assert not Path("seen.jsonl").exists()


def test_only_passwords_are_starred():
    assert PASSWORD not in command("run", "a.yaml", f"rtsp://a:{PASSWORD}@127.0.0.1:9/").stderr
    assert redacted("rtsp:/u:a@host?X-Amz-Signature=1") == "rtsp:/u:***@host?X-Amz-Signature=***"
    assert redacted("at rtsp://u:a/b@c@host/x?pwd=1&n=2") == "at rtsp://u:***@host/x?pwd=***&n=2"
    assert redacted(plain := "hf://a/b@v1 http://host:80/a max_token=5") == plain


@needs_relay
@pytest.mark.parametrize("batch", [False, True])
def test_a_camera_that_is_kept_up_with_loses_no_frame(backend, batch, tmp_path):
    with relay(tmp_path, free_port()) as url, sending(film(), url, RATE):
        summary, seen = watched(url, backend, counting(batch), items=30, every=2)
        with pytest.raises(gpuflow.InputError, match="401"):
            watched(url.replace(PASSWORD, "wrong"))
    assert [it["frame"] for it in seen] == list(range(0, 60, 2))
    np.testing.assert_allclose(np.diff([it["time"] for it in seen[1:]]), 2 / RATE, atol=1e-4)
    assert_numbered_rightly(seen)
    assert (summary["dropped"], summary["decoded"]["gpu" if backend == "cuda" else "cpu"]) == (0, 30)


def test_a_slow_pipeline_gets_fresh_frames_and_the_rest_are_counted(backend, monkeypatch):
    monkeypatch.setattr(camera, "_LATE_SECONDS", 0.1)
    Path("slow.py").write_text("import time\ndef wait(n):\n    time.sleep(0.1)\n")
    spec = counting(then=[{"call": "wait", "function": "slow.py:wait", "args": ["n"], "writes": ["n"]}])
    with sending(film(), (url := f"udp://127.0.0.1:{free_port()}") + "?pkt_size=1316", RATE, "mpegts"):
        summary, seen = watched(url, backend, spec, items=24, in_flight=1)
    assert_numbered_rightly(seen)
    assert seen[-1]["frame"] > 70
    assert summary["dropped"] == seen[-1]["frame"] + 1 - len(seen)


def test_a_live_url_of_jpegs_is_called_again_when_it_ends(backend, caplog):
    from PIL import Image

    from tests.media.support import moving

    def answer(request):
        request.send_response(200)
        request.send_header("Content-Type", "multipart/x-mixed-replace; boundary=next")
        request.end_headers()
        for number in range(10):
            Image.fromarray(moving(number)).save(file := io.BytesIO(), "JPEG", quality=95)
            head = f"--next\r\nContent-Type: image/jpeg\r\nContent-Length: {file.tell()}\r\n\r\n"
            request.wfile.write(head.encode() + file.getvalue() + b"\r\n")
            time.sleep(0.01)

    with serving(answer) as site:
        _, seen = watched(site, backend, items=25, live=True)
    assert [it["n"] for it in seen] == [it % 10 for it in range(25)]
    assert "connected again" in caplog.text and PASSWORD not in caplog.text


def test_damage_costs_the_frames_up_to_a_keyframe_and_no_others(caplog):
    import av

    data = bytearray(Path(film("a.mkv")).read_bytes())
    with av.open("a.mkv") as container:
        victim = bytes(list(container.demux(video=0))[13])
    data[data.index(victim) : data.index(victim) + 4] = b"\x7f" * 4
    with serving(giving(data)) as site:
        summary, seen = watched(site, items=20, live=True)
    assert [it["n"] for it in seen] == [it["frame"] for it in seen] == [*range(13), *range(20, 27)]
    assert summary["dropped"] == 7 and "damaged" in caplog.text


def test_a_closed_terminal_ends_it_and_its_thread_does_not_outlive_python():
    def answer(request):
        giving(Path("a.ts").read_bytes(), 1 << 30)(request)
        until(Path("seen.jsonl").exists)
        readers.extend(it for it in threading.enumerate() if it.name == "gpuflow-camera")
        os.kill(os.getpid(), signal.SIGHUP)

    film("a.ts")
    readers = []
    with serving(answer) as site:
        summary, seen = watched(site, to=["n=seen.jsonl", "x=seen.mkv"], live=True)
    assert summary["items"] == len(seen) == len(by_pyav("seen.mkv")[0])
    assert readers and not any(it.daemon for it in readers)


def test_a_run_that_fails_keeps_what_the_camera_has_shown():
    spec = counting(then=[{"compute": "check", "do": "assert n != 15, 'unlucky'"}])
    with (
        serving(giving(Path(film("a.ts")).read_bytes())) as site,
        pytest.raises(gpuflow.RunError, match="unlucky"),
    ):
        watched(site, spec=spec, to=["n=seen.jsonl", "x=seen.mp4"], live=True)
    assert len(lines("seen.jsonl")) == len(by_pyav("seen.mp4")[0]) == 15


@needs_relay
def test_a_camera_may_go_away_and_ctrl_c_leaves_whole_outputs(backend, tmp_path):
    port, seen = free_port(), Path("seen.jsonl")
    places = "-o", "n=seen.jsonl", "-o", "x=seen.mp4", "--json", "--backend", backend
    line = [sys.executable, "-m", "gpuflow", "run", write(tmp_path, counting()), *places]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}

    def count():
        return seen.read_bytes().count(b"\n") if seen.exists() else 0

    with contextlib.ExitStack() as stack:
        with relay(tmp_path, port) as url, sending(film(), url, RATE):
            pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
            run = stack.enter_context(
                subprocess.Popen(
                    [*line, "-i", url], env=variables, preexec_fn=hearing_ctrl_c, text=True, **pipes
                )
            )
            stack.callback(run.kill)
            until(lambda: count() >= 15)
        time.sleep(0.5)
        before = count()
        with relay(tmp_path, port), sending(film("other.mp4", size=(120, 200)), url, RATE):
            until(lambda: count() >= before + 15)
            run.send_signal(signal.SIGINT)
            printed, said = run.communicate(timeout=60)
    found = lines(seen)
    assert run.returncode == 0, said
    assert said.count("the connection is lost") == said.count("connected again") == 1
    assert PASSWORD not in printed + said + "".join(it.read_text() for it in Path().glob("*.jsonl*"))
    assert json.loads(printed)["items"] == len(found) == len(by_pyav("seen.mp4")[0])
    assert_numbered_rightly(found[:before])
    assert (gaps := np.diff([it["time"] for it in found])).min() > 0 and gaps[before - 1] > 0.4
    assert [it for it in visible() if "seen" in it] == ["seen.jsonl", "seen.mp4"]
