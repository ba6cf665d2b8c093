"""Every op against TensorFlow, on drawn attributes and shapes. `--hypothesis-profile long` draws many more."""

import itertools

import numpy as np
import pytest
from hypothesis import settings

pytest.importorskip("tensorflow")

from migrate.frontends.tensorflow.export.ops import entries
from migrate.frontends.tensorflow.export.tf2onnx_ops import TRUSTED
from tests.frontends.tensorflow.ops.drawing import drawers
from tests.frontends.tensorflow.ops.oracle import explore

TESTED_IN_WHOLE_MODELS = ("detection", "ragged", "sampling", "selection", "sets", "sparse_tensors")
each_op = pytest.mark.parametrize("drawer", drawers(), ids=lambda drawer: drawer.name)


@each_op
def test_onnx_matches_tensorflow(drawer):
    numbers = itertools.count()

    def check(drawn):
        converted = drawn.converted()
        trial = converted.trial()
        assert not trial.faults_in_onnx_runtime(), trial.description
        if next(numbers) % 4 == 1:  # The first graph is the simplest.
            assert not converted.faults_on_classic_targets(), trial.description

    explore(drawer, check)


def some(ops):
    """Picks the cases of these space-separated ops."""
    return pytest.mark.parametrize("drawer", [d for d in drawers() if d.op in ops.split()], ids=lambda d: d.name)


def assert_matches_on(drawer, **odd):
    def check(drawn):
        trial = drawn.trial()
        assert not trial.faults_in_onnx_runtime(), trial.description

    explore(drawer, check, max_examples=settings().max_examples // 3, **odd)


@some(
    "Atan2 Cumprod DivNoNan Einsum Erfc Erfinv Expm1 FloorMod InTopKV2 Lgamma LinSpace Log1p "
    "MatrixBandPart MatrixSetDiagV3 MulNoNan OneHot ScatterNd Softplus UnsortedSegmentSum Xlogy "
    "Bucketize ResizeArea"
)
def test_nan_and_infinity(drawer):
    assert_matches_on(drawer, specials=(np.nan, np.inf, -np.inf, -0.0))


@some(
    "ClipByValue CumulativeLogsumexp HSVToRGB MaxPool MaxPoolWithArgmax NthElement TensorScatterMin TopKV2 "
    "UnsortedSegmentMax"
)
def test_infinity(drawer):
    """Where NaN comes in these ops' order depends on which of its kernels TensorFlow picks."""
    assert_matches_on(drawer, specials=(np.inf, -np.inf))


@some("All BroadcastArgs ConcatV2 Cumprod Einsum MatMul Max Mean Reshape Softmax StridedSlice UnsortedSegmentSum")
def test_empty_tensors(drawer):
    assert_matches_on(drawer, empties=True)


@pytest.mark.gpu
@each_op
def test_engine_matches_tensorflow(drawer):
    def check(drawn):
        trial = drawn.trial()
        assert not trial.faults_on_the_gpu(), trial.description

    explore(drawer, check)


def test_every_op_has_a_case():
    own = {op for op, entry in entries().items() if not entry.lower.__module__.endswith(TESTED_IN_WHOLE_MODELS)}
    assert (own | TRUSTED) - {drawer.op for drawer in drawers()} == set()
