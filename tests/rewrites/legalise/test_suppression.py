"""Every version of suppression, in every variant, picks what TensorFlow picks and in the same order."""

import numpy as np
import pytest

from migrate.frontends.tensorflow.library import tf
from rewrites.legalise import suppression
from tests.rewrites.legalise.pairs import Pair, scene

raw = tf.raw_ops


def named(boxes, scores, limit):
    return {"boxes": boxes, "scores": scores, "max_output_size": limit}


USUAL = {"iou_threshold": 0.5, "score_threshold": 0.25}
VERSIONS = {
    "v1": lambda *a: raw.NonMaxSuppression(**named(*a), iou_threshold=0.25),
    "v2": lambda *a: raw.NonMaxSuppressionV2(**named(*a), iou_threshold=0.0),
    "v3": lambda *a: raw.NonMaxSuppressionV3(**named(*a), **USUAL),
    "v3 keeps all": lambda *a: raw.NonMaxSuppressionV3(**named(*a), iou_threshold=1.0, score_threshold=-np.inf),
    "v4": lambda *a: raw.NonMaxSuppressionV4(**named(*a), **USUAL),
    "v4 padded": lambda *a: raw.NonMaxSuppressionV4(**named(*a), **USUAL, pad_to_max_output_size=True),
    "v5 hard": lambda *a: raw.NonMaxSuppressionV5(**named(*a), **USUAL, soft_nms_sigma=0.0),
    "v5 soft": lambda *a: raw.NonMaxSuppressionV5(**named(*a), **USUAL, soft_nms_sigma=0.3),
    "v5 soft padded": lambda *a: raw.NonMaxSuppressionV5(
        **named(*a), iou_threshold=1.0, score_threshold=0.5, soft_nms_sigma=0.1, pad_to_max_output_size=True
    ),
}


@pytest.fixture(params=["unrolled", "looped"])
def variant(request, monkeypatch):
    """The blocks are made narrow, so that a small scene needs several."""
    monkeypatch.setattr(suppression, "MOST_UNROLLED_PICKS", 1000 if request.param == "unrolled" else 0)
    monkeypatch.setattr(suppression, "BLOCK_PAIRS", 1)
    return request.param


@pytest.mark.parametrize(("n", "limit"), [(1, 3), (9, 14), (200, 30)])
@pytest.mark.parametrize("version", VERSIONS)
def test_versions(version, n, limit, variant):
    pair = Pair(lambda boxes, scores: VERSIONS[version](boxes, scores, limit), scene(0, n))
    assert ("Loop" in pair.graph.op_counts()) == (variant == "looped" and n > 1)
    picks = 0
    for seed in range(12):
        # Soft scores that are equal in theory differ by rounding, so only hard suppression is given ties.
        feed = scene(2 * seed, n) if "soft" in version else scene(seed, n, levels=4 if seed > 5 else None)
        picks += len(pair.check(feed)[0])
    assert picks
    pair.check({**scene(0, n), "scores": np.zeros(n, np.float32)})


def test_scores_that_are_not_finite(variant):
    pair = Pair(lambda boxes, scores: VERSIONS["v3 keeps all"](boxes, scores, 12), scene(0, 9))
    feed = scene(0, 9)
    feed["scores"][[1, 3, 4, 6]] = [np.nan, np.inf, -np.inf, -3]
    assert len(pair.check(feed)[0]) == 7


def test_soft_suppression_of_negative_scores(variant):
    def build(boxes, scores):
        return raw.NonMaxSuppressionV5(
            **named(boxes, scores, 12), iou_threshold=1.0, score_threshold=-0.4, soft_nms_sigma=0.2
        )

    pair = Pair(build, scene(0, 15))
    for seed in range(0, 12, 2):
        feed = scene(seed, 15)
        assert (pair.check({**feed, "scores": feed["scores"] - 0.6})[1] < 0).any()


def test_a_long_chain_in_which_each_box_spares_the_next_but_one(variant):
    left = np.arange(90, dtype=np.float32) / 4
    feed = {"boxes": np.stack([0 * left, left, 0 * left + 1, left + 1], 1), "scores": 100 - left}
    pair = Pair(lambda boxes, scores: tf.image.non_max_suppression(boxes, scores, 50, 0.5), feed)
    assert pair.check(feed)[0].tolist() == list(range(0, 90, 2))


@pytest.mark.parametrize("version", ["v3", "v5 soft"])
def test_a_range_of_sizes(version, variant, tmp_path):
    pair = Pair(lambda boxes, scores: VERSIONS[version](boxes, scores, 6), scene(0, 2), scene(0, 150))
    for n in (2, 7, 64, 150):
        pair.check(scene(2 * n, n))
    pair.assert_builds(tmp_path)


def test_thresholds_and_limit_as_inputs(variant):
    def build(boxes, scores, limit, overlap, least):
        return tf.image.non_max_suppression(boxes, scores, limit, overlap, least)

    def feed(limit, overlap, least):
        return {**scene(0, 30), "limit": np.int32(limit), "overlap": np.float32(overlap), "least": np.float32(least)}

    pair = Pair(build, feed(0, 0, 0))
    counts = [len(pair.check(feed(*options))[0]) for options in [(0, 0.5, 0), (4, 0.5, 0), (99, 0.1, 0), (99, 1, 0.5)]]
    assert len(set(counts)) == 4


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize(
    ("per_class", "total", "pads", "clips"), [(4, 7, False, True), (3, 20, True, False), (30, 99, False, False)]
)
def test_combined(shared, per_class, total, pads, clips, variant):
    def build(boxes, scores):
        return list(tf.image.combined_non_max_suppression(boxes, scores, per_class, total, 0.4, 0.3, pads, clips))

    def feed(seed, images):
        return scene(seed, images, 25, 1 if shared else 3, classes=[3])

    pair = Pair(build, feed(0, 1), feed(0, 3))
    assert all(pair.check(feed(seed, 1 + seed % 3))[3].all() for seed in range(6))


def test_memory_does_not_grow_with_the_square_of_the_anchors():
    n = 40_000
    pair = Pair(lambda boxes, scores: tf.image.non_max_suppression(boxes, scores, 300, 0.7), scene(0, n))
    assert max(np.prod(value.shape) for node in pair.graph.walk() for value in node.outputs) <= 30 * n
    assert len(pair.check(scene(0, n))[0]) == 300


def test_the_limits_are_reported():
    pair = Pair(lambda boxes, scores: VERSIONS["v3"](boxes, scores, 5), scene(0, 9))
    assert pair.notes == [
        "Suppression over 1 x 9 boxes keeps up to 5 each; drops overlaps above 0.5; scores above 0.25."
    ]
