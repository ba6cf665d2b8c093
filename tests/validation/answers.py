"""A detector's right answer, and wrong ones of each sort."""

import numpy as np

ROWS = 100
OUTPUTS = ["boxes", "scores", "classes", "count"]


def right(found=60, seed=0):
    """Scores are close together, so that no single row carries much of their sum."""
    rng, is_found = np.random.default_rng(seed), np.arange(ROWS) < found
    corners = rng.uniform(0, 0.5, (1, ROWS, 2))
    answer = {
        "boxes": np.concatenate([corners, corners + rng.uniform(0.1, 0.5, (1, ROWS, 2))], 2) * is_found[:, None],
        "scores": (np.linspace(0.95, 0.55, found)[np.arange(ROWS) % found] + 0.001 * seed)[None] * is_found,
        "classes": rng.integers(1, 90, (1, ROWS)) * is_found,
        "count": np.array([found]),
    }
    return {name: value.astype(np.float32) for name, value in answer.items()}


def reordered(answer, order):
    for name in OUTPUTS[:3]:
        answer[name][0, : len(order)] = answer[name][0, order]


def shifted_values(answer, found):
    answer["boxes"][0, :found] += 0.05


def best_boxes_garbage(answer, found):
    answer["boxes"][0, :2] = [[0.9, 0.9, 3.0, 3.0], [-2.0, -2.0, 0.01, 0.01]]


def one_box_nan(answer, found):
    answer["boxes"][0, found - 1] = np.nan


def other_classes(answer, found):
    answer["classes"][0, :found] += 1


def rows_reversed(answer, found):
    reordered(answer, np.arange(found)[::-1])


def boxes_reversed(answer, found):
    answer["boxes"][0, :found] = answer["boxes"][0, :found][::-1].copy()


def best_row_repeated(answer, found):
    reordered(answer, np.arange(found) // 2)


def half_the_rows(answer, found):
    for name in OUTPUTS[:3]:
        answer[name][0, found // 2 :] = 0
    answer["count"][0] = found // 2


def count_too_high(answer, found):
    answer["count"] += 1


def other_padding(answer, found):
    answer["classes"][0, found:] = -1


def dirty_padding(answer, found):
    answer["scores"][0, found + 20] = 0.3


FAULTS = [
    shifted_values,
    best_boxes_garbage,
    one_box_nan,
    other_classes,
    rows_reversed,
    boxes_reversed,
    best_row_repeated,
    half_the_rows,
    count_too_high,
    other_padding,
    dirty_padding,
]


def wrong(fault, found=60, seed=0):
    fault(answer := right(found, seed), found)
    return answer
