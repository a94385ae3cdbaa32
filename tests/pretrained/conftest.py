import functools

import pytest

from tests.engines.conftest import engine  # noqa: F401
from tests.pretrained import support


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Gives the folder of a narrow model with seeded weights, by the name of its class."""
    pytest.importorskip("transformers"), pytest.importorskip("torch")
    root = tmp_path_factory.mktemp("models")
    return functools.cache(lambda name: support.save(root / name, name))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    return support.write_photos(tmp_path_factory.mktemp("photos"))
