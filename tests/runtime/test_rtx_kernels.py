"""Which processes store TensorRT-RTX's compiled kernels. The engine is a stand-in, since nothing is run."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
from unittest.mock import MagicMock

if sys.argv[1] == "imported":
    import tensorrt_rtx
from migrate.runtime.backends import installed, rtx

found, engine = installed.backend(), MagicMock(num_io_tensors=0, num_optimization_profiles=0)
found.gpu = MagicMock()
engine.create_runtime_config().create_runtime_cache().serialize.return_value = b"kernels"
with rtx._tf32(False):
    found._create_context(engine, b"plan").close()
"""


@pytest.mark.parametrize(("before", "variable", "files"), [("", "", 1), ("imported", "", 0), ("imported", "0", 1)])
def test_kernels_are_stored_only_if_no_builder_can_have_chosen_tf32(tmp_path, monkeypatch, before, variable, files):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("TRT_MIGRATE_LIBRARY", "tensorrt-rtx")
    monkeypatch.setenv("TRT_MIGRATE_CACHE", str(tmp_path))
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", variable)
    subprocess.run([sys.executable, "-c", SCRIPT, before], check=True)
    assert len(list(tmp_path.iterdir())) == files
