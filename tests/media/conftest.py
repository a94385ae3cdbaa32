import pytest

from gpuflow.data.video import clip
from tests.data.conftest import in_empty_folder  # noqa: F401


@pytest.fixture
def many_sessions(monkeypatch):
    """Even a short clip is shared among decoders."""
    monkeypatch.setattr(clip, "decoding_threads", lambda: 3)
    monkeypatch.setattr(clip, "_SECONDS_A_SESSION", 0.5)
