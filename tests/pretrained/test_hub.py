"""Against a small hub on loopback."""

import hashlib
import http.server
import threading

import pytest

import gpuflow
from tests.support import command

COMMITS = {"main": "a" * 40, "refs%2Fpr%2F1": "b" * 40}


@pytest.fixture
def hub(small, tmp_path, monkeypatch):
    folders = dict(zip(COMMITS.values(), map(small, ("ResNetModel", "Dinov2Model")), strict=True))
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            _, _, name, _, revision, file = [*self.path.split("/", 5), *[""] * 5][:6]
            commit, data, status, error = COMMITS.get(revision, revision), b"", 404, None
            if name != "model":
                status, error = (403, "GatedRepo") if name == "gated" else (401, "RepoNotFound")
            elif commit not in folders:
                error = "RevisionNotFound"
            elif (folders[commit] / file).is_file():
                status, data = 200, (folders[commit] / file).read_bytes()
            self.send_response(status)
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha256(data).hexdigest())
            self.send_header("Content-Length", len(data))
            if status != 200:
                self.send_header("X-Error-Code", error or "EntryNotFound")
            self.end_headers()
            return data

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        server.asked = asked
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("owner/gated", "is gated: accept its terms"),
        ("owner/other", "check the name"),
        ("owner/model@old", "has no revision 'old'"),
        ("owner/model/config.json", "name the repository"),
        ("model", "write hf://OWNER/REPO"),
    ],
)
def test_what_the_hub_refuses_is_said_in_a_line(hub, name, message):
    finished = command("check", f"hf://{name}")
    assert finished.returncode == 2
    assert message in finished.stderr
    assert len(finished.stderr.splitlines()) == 1


def test_revisions_are_told_apart_and_the_cache_serves_without_the_hub(hub, monkeypatch):
    def width(name):
        finished = command("run", f"hf://owner/{name}", "--backend", "cpu", "-p", "batch=4")
        assert finished.returncode == 0, finished.stderr
        return finished.stdout.split()[1]

    assert (width("model"), width("model@refs/pr/1")) == ("float32[64]", "float32[32]")
    hub.asked.clear()
    assert width("model") == "float32[64]"
    assert [it for it in hub.asked if "/resolve/" in it] == ["/owner/model/resolve/main/config.json"]
    hub.shutdown(), hub.server_close()
    assert width("model") == "float32[64]"
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE is set" in command("check", "hf://owner/other").stderr


@pytest.mark.parametrize("name", ["owner/model", "hf:owner/model"])
def test_a_name_without_the_scheme_is_shown_with_it(name):
    with pytest.raises(gpuflow.SpecError, match=r"write hf://owner/model$"):
        gpuflow.load(name)
