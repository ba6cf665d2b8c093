"""Whole models against TensorFlow: at one size with TensorFlow 2's loops, and over ranges with TensorFlow 1's."""

import pytest

pytest.importorskip("tensorflow")

from migrate.frontends.tensorflow.export.ops import entries
from migrate.frontends.tensorflow.library import tf
from migrate.frontends.tensorflow.safety.allowed import called_nodes
from migrate.targets import Target
from rewrites.ir.errors import NodeError
from tests.frontends.architectures import bags, decoders, detectors, lengths  # noqa: F401 - they fill MODELS
from tests.frontends.architectures.catalogue import MODELS, Model, integers

QUICK = {
    False: "into_an_array.where, with_a_cache.long, with_a_break.read resized, sets.union, "
    "masked_recurrence.backwards, cut_to_the_longest.convolution, regulated.strided, regulated.reflected, "
    "regulated.bilinear, mask_rcnn.sliced, on_ragged_ids.to tensor, on_sparse_ids.filled, list_difference",
    True: "after_a_prompt.to a width, masked.rows, regulated_by_a_mask, on_sparse_ids.from dense",
}


def cases(marks):
    return pytest.mark.parametrize(
        ("name", "ranged"),
        [pytest.param(name, ranged, marks=marks(name, ranged)) for name in MODELS for ranged in (False, True)],
    )


def converted(name, ranged):
    return MODELS[name].converted(ranged, version=1 if ranged else 2)


@cases(lambda name, ranged: () if name in QUICK[ranged].split(", ") else pytest.mark.long)
def test_onnx_matches_tensorflow(name, ranged):
    model = converted(name, ranged)
    assert not model.trial().faults_in_onnx_runtime()
    assert not model.trial(Target((8, 5))).faults_in_onnx_runtime()


@cases(lambda name, ranged: pytest.mark.gpu)
def test_engine_matches_tensorflow(name, ranged):
    assert not converted(name, ranged).trial().faults_on_the_gpu()


def test_a_map_over_a_range_of_batches_builds():
    trial = converted("ssd.mapped", True).trial()
    assert not trial.faults_in_onnx_runtime()
    assert trial.engine()


def test_a_decoder_leaves_its_loop_when_it_has_ended():
    model = converted("into_an_array.long flags", False)
    (loop,) = (node for node in model.graph.walk() if node.op == "Loop")
    assert loop.arg(0) is None
    assert len({int(outputs["y2"]) for outputs in model.expected}) > 1


def test_a_mask_that_meets_no_axis_is_refused():
    with pytest.raises(NodeError, match="no upper bound"):
        Model(lambda n: tf.sequence_mask(n), {"n": integers(1, 5, 3)}).converted()


@pytest.mark.long
def test_every_op_on_sets_and_on_sparse_or_ragged_tensors_is_in_a_model():
    families = ("ragged", "sets", "sparse_tensors")
    own = {op for op, entry in entries().items() if entry.lower.__module__.endswith(families)}
    assert own - {node.op for model in MODELS.values() for node in called_nodes(model.graph(False, 2)[0])} == set()
