"""Compare detections as sets of rows: near-equal scores may change places, and one at a threshold may come or go."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from migrate.compare import Comparison, Tolerance, allowance, errors, scale_of


def row_outputs(want: Mapping[str, np.ndarray]) -> tuple[list[str], int]:
    """The outputs that have one row per detection, and how many leading axes number the rows (images, then rows)."""
    boxes = [value for value in want.values() if value.ndim > 1 and value.shape[-1] == 4]
    lead = min(boxes, key=lambda value: value.ndim) if boxes else max(want.values(), key=lambda value: value.ndim)
    depth = max(lead.ndim - 1, 1)
    return [name for name, value in want.items() if value.ndim and value.shape[:depth] == lead.shape[:depth]], depth


def _table(arrays: list[np.ndarray], depth: int) -> np.ndarray:
    """[images, rows, columns]"""
    images, rows = int(np.prod(arrays[0].shape[: depth - 1])), arrays[0].shape[depth - 1]
    return np.concatenate(
        [a.reshape(images, rows, int(np.prod(a.shape[depth:]))).astype(np.float64) for a in arrays], 2
    )


def _filled(rows: np.ndarray) -> int:
    """How many rows come before the padding, which is a closing run of equal rows, or of rows that are mostly zero."""
    if not len(rows):
        return 0
    differing = np.flatnonzero((rows != rows[-1]).any(axis=1))
    start = int(differing[-1]) + 1 if len(differing) else 0
    return start if len(rows) - start > 1 or np.mean(rows[-1] == 0) > 0.6 else len(rows)


def count_detections(want: Mapping[str, np.ndarray]) -> int:
    names, depth = row_outputs(want)
    return sum(map(_filled, _table([want[name] for name in names], depth))) if names else 0


def _match(got: np.ndarray, want: np.ndarray, allowed: np.ndarray) -> list[tuple[int, int]]:
    """Pairs of (row of got, row of want) that agree. Each row is used once."""
    pairs, free = [], np.ones(len(got), bool)
    for index, row in enumerate(want):
        gap = errors(got, np.broadcast_to(row, got.shape))
        fits = np.flatnonzero(free & (gap <= allowed[index]).all(axis=1))
        if len(fits):
            best = int(fits[np.argmin(gap[fits].sum(axis=1))])
            free[best] = False
            pairs.append((best, index))
    return pairs


def compare_detections(
    subject: str, got: Mapping[str, np.ndarray], want: Mapping[str, np.ndarray], tolerance: Tolerance
) -> dict[str, Comparison]:
    """Comparisons for the outputs that hold rows or their count. The others are left to the usual rules."""
    names, depth = row_outputs(want) if want else ([], 0)
    if not names or len({got[name].shape[:depth] for name in names}) > 1:
        return {}
    for name in names:
        a, b = got[name], want[name]
        if (a.ndim, a.shape[: depth - 1], a.shape[depth:]) != (b.ndim, b.shape[: depth - 1], b.shape[depth:]):
            return {}
    ours, theirs = (_table([side[name] for name in names], depth) for side in (got, want))
    whole = {name: bool((want[name] == np.round(want[name])).all()) for name in names}  # Classes come as floats.
    limits = _table([allowance(want[n], tolerance).clip(max=0.49 if whole[n] else np.inf) for n in names], depth)
    matched = total = drift = 0
    gaps, padding_agrees = [np.zeros(theirs.shape[2])], True
    for a, b, allowed in zip(ours, theirs, limits, strict=True):
        m, n = _filled(a), _filled(b)
        pairs = _match(a[:m], b[:n], allowed)
        gaps += [errors(a[i], b[j]) for i, j in pairs]
        matched, total, drift = matched + len(pairs), total + max(m, n), max(drift, abs(m - n))
        # Rows may swap with their neighbours, but a list in another order altogether is wrong.
        matched -= sum(abs(i - j) > max(3, n // 4) for i, j in pairs) if tolerance.detections < 0.05 else 0
        if m < len(a) and n < len(b):
            padding_agrees &= bool((errors(a[-1], b[-1]) <= allowed[-1]).all())
        elif len(a) != len(b) and abs(len(a) - len(b)) > tolerance.detections * len(b):
            padding_agrees = False
    passed = padding_agrees and total - matched <= int(tolerance.detections * total)
    passed &= abs(ours.shape[1] - theirs.shape[1]) <= drift
    note = f"{matched} of {total} detections matched" + ("" if padding_agrees else "; the rows after them differ")
    results, column, largest = {}, 0, np.max(gaps, axis=0)
    for name in names:
        width = int(np.prod(want[name].shape[depth:]))
        error = float(largest[column : column + width].max(initial=0))
        scale = scale_of(want[name].astype(np.float64)) or 1.0
        results[name] = Comparison(subject, name, passed, error, error / scale, 1.0, total - matched, total, note)
        column += width
    for name, value in want.items():
        is_count = name not in names and value.shape == got[name].shape == want[names[0]].shape[: depth - 1]
        if is_count and passed and 0 < (error := float(errors(got[name], value).max(initial=0))) <= drift:
            results[name] = Comparison(subject, name, True, error, note="differs by the unmatched detections")
    return results
