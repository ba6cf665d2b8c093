import os
from pathlib import Path

import pytest

from tests.runtime.conftest import on_cpu  # noqa: F401


@pytest.fixture(scope="session")
def sdks():
    """NVIDIA's headers, from outside the project: tensorrt-VERSION/include, deepstream-VERSION/sources/includes."""
    if "TRT_MIGRATE_SDKS" not in os.environ:
        pytest.skip("TRT_MIGRATE_SDKS names no folder with the headers of TensorRT and DeepStream")
    return Path(os.environ["TRT_MIGRATE_SDKS"])
