from tests.data.conftest import in_empty_folder  # noqa: F401
