"""Every op against TensorFlow, on drawn attributes and shapes. `--hypothesis-profile long` draws many more."""

import pytest

pytest.importorskip("tensorflow")

from migrate.export.registry import entries
from migrate.export.tf2onnx_ops import TRUSTED
from tests.ops.drawing import drawers
from tests.ops.oracle import explore

TESTED_WITH_THE_DETECTORS = ("detection", "sampling", "selection")
each_op = pytest.mark.parametrize("drawer", drawers(), ids=lambda drawer: drawer.name)


@each_op
def test_onnx_matches_tensorflow(drawer):
    def check(drawn):
        trial = drawn.trial()
        assert not trial.faults_in_onnx_runtime(), trial.description

    explore(drawer, check)


@pytest.mark.gpu
@each_op
def test_engine_matches_tensorflow(drawer):
    def check(drawn):
        trial = drawn.trial()
        assert not trial.faults_on_the_gpu(), trial.description

    explore(drawer, check)


def test_every_op_has_a_case():
    own = {op for op, entry in entries().items() if not entry.lower.__module__.endswith(TESTED_WITH_THE_DETECTORS)}
    assert (own | TRUSTED) - {drawer.op for drawer in drawers()} == set()
