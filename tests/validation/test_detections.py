"""Detections are matched as rows: harmless differences pass, and each sort of wrong answer fails."""

import numpy as np
import pytest

from migrate.validation.arrays import TOLERANCES
from migrate.validation.compare import Criteria, fault
from migrate.validation.detections import count_detections
from tests.validation import answers


def judge(got, want, precision="fp32"):
    return fault(Criteria(TOLERANCES[precision], {}, list(want)).compare("engine", got, want))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("found", [3, 60])
@pytest.mark.parametrize("mistake", answers.FAULTS)
def test_a_wrong_answer_is_rejected(mistake, found, precision):
    assert judge(answers.right(found), answers.right(found), precision) is None
    assert judge(answers.wrong(mistake, found), answers.right(found), precision) is not None


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("mistake", [answers.rows_reversed, answers.best_boxes_garbage])
def test_boxes_without_scores_are_held_to_their_order(mistake, precision):
    assert judge({"boxes": answers.wrong(mistake)["boxes"]}, {"boxes": answers.right()["boxes"]}, precision)


def test_rows_with_equal_scores_may_change_places():
    want = answers.right()
    want["scores"][0, 1] = want["scores"][0, 0] - 1e-6
    got = {name: value.copy() for name, value in want.items()}
    answers.reordered(got, [1, 0])
    assert judge(got, want) is None


def test_the_weakest_detection_may_fall_below_the_threshold():
    got = answers.right()
    for name in answers.OUTPUTS[:3]:
        got[name][0, 59] = 0
    got["count"] -= 1
    assert judge(got, answers.right()) is None


def test_padding_rows_that_differ_by_rounding_are_no_detections():
    want, got, rng = answers.right(), answers.right(), np.random.default_rng(0)
    got["masks"] = rng.random((1, answers.ROWS, 5, 5), np.float32)
    got["masks"][0, 60:] = 0.47
    want["masks"] = got["masks"] + np.float32(3e-8) * rng.integers(-1, 2, got["masks"].shape).astype(np.float32)
    assert count_detections(want) == 60
    assert judge(got, want) is None
