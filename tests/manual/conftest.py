from tests.data.conftest import in_empty_folder  # noqa: F401
from tests.examples.conftest import photos, resnet, resnet_weights  # noqa: F401
