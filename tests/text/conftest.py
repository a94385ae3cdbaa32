from tests.engines.conftest import engine  # noqa: F401
from tests.failures.conftest import in_its_own_folder  # noqa: F401
