import pytest


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setenv("TRT_MIGRATE_LIBRARY", "tests.runtime.cpu_backend:OnCpu")


@pytest.fixture
def without_gpu(monkeypatch):
    monkeypatch.setenv("TRT_MIGRATE_LIBRARY", "tests.runtime.cpu_backend:WithoutGpu")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def runtime(request):
    """Run a test with the backend on ONNX Runtime, and again with the installed TensorRT."""
    if request.param == "cpu":
        request.getfixturevalue("on_cpu")
