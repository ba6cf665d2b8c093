"""Both forms of a suppression, in TensorRT, on hard inputs. TRT_MIGRATE_DETECTORS names what `cases` has recorded."""

import os
from pathlib import Path

import numpy as np
import pytest

from migrate.bundle.report import TensorSpec
from migrate.runtime.backends.installed import backend
from migrate.runtime.backends.interface import BuildRequest
from migrate.runtime.proof import POISON
from migrate.runtime.runner import loaded

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    if "TRT_MIGRATE_DETECTORS" in os.environ:
        return Path(os.environ["TRT_MIGRATE_DETECTORS"])
    from tests.detectors.cases import record

    record(folder := tmp_path_factory.mktemp("detectors"), backend().target)
    return folder


@pytest.mark.parametrize("form", ["plugin", "standard"])
@pytest.mark.parametrize("name", ["ssd_2", "ssd_91", "boxes_by_class", "looped", "tensorflow"])
def test_every_run_gives_the_rows_of_numpy(recorded, name, form):
    if form == "plugin" and "BatchedNMSDynamic_TRT" not in backend().plugin_names():
        pytest.skip("this TensorRT lacks the plugin")
    stored = dict(np.load(recorded / f"{name}.npz"))
    kinds = {key.split()[0] for key in stored} - (set() if form == "plugin" and name != "tensorflow" else {"tied"})
    specs = [TensorSpec(key, "float32", list(stored[f"empty {key}"].shape)) for key in ("boxes", "scores")]
    with loaded(backend(), backend().build(BuildRequest(recorded / f"{name}.{form}.onnx", specs))) as runner:
        for kind in sorted(kinds):
            for poison in POISON * 3:
                got = runner.run({spec.name: stored[f"{kind} {spec.name}"] for spec in specs}, poison)
                np.testing.assert_array_equal(got["number"], stored[f"{kind} number"], kind)
                np.testing.assert_allclose(got["rows"], stored[f"{kind} rows"], 0, 1e-6, err_msg=kind)
