"""Nothing heavy is imported here, so the tests of the target's side also run where there is no TensorFlow."""

import importlib.util
import os
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    settings.register_profile("quick", max_examples=12, derandomize=True, **common)
    settings.register_profile("long", max_examples=250, derandomize=True, **common)
    settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and item.config.getoption("--hypothesis-profile", None) != "long":
        pytest.skip("it takes minutes; pass --hypothesis-profile long")
    if item.get_closest_marker("gpu"):
        from migrate.runtime.cuda import find_gpu

        if find_gpu() is None:
            pytest.skip("there is no GPU here")


@pytest.fixture(scope="session")
def shared():
    """The folder of third-party models, which is not part of the project."""
    folder = Path(os.environ.get("TRT_MIGRATE_SHARED", Path(__file__).resolve().parents[2] / "shared"))
    if not (folder / "models").is_dir():
        pytest.skip(f"the third-party models are not at {folder}; set TRT_MIGRATE_SHARED")
    return folder
