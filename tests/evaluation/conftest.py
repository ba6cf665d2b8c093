import pytest

from tests.evaluation import sets
from tests.runtime.conftest import on_cpu, runtime, without_gpu  # noqa: F401


@pytest.fixture
def striped(tmp_path, monkeypatch):
    """A classifier in `bundle`, and 48 images in the class folders of `set`. Gives the images, labels and files."""
    monkeypatch.chdir(tmp_path)
    sets.classifier(tmp_path / "bundle")
    pixels, labels = sets.striped(48)
    return pixels, labels, sets.class_folders(tmp_path / "set", pixels, labels)
