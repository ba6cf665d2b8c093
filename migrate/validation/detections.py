"""Compare detections as sets of rows: near-equal scores may change places, and one at a threshold may come or go."""

from typing import Dict, Iterator, List, Mapping, NamedTuple, Sequence, Tuple

import numpy as np

from migrate.validation.arrays import (
    NOISE_FACTOR,
    TOLERANCES,
    Comparison,
    Noise,
    Tolerance,
    allowance,
    errors,
    finite,
    largest,
    scale_of,
)

Arrays = Mapping[str, np.ndarray]
BOX, MASK, OTHER = range(3)
FEWEST_SORTED = 7
"""So many steps down in a row show that a column holds the scores."""
MOST_NOISE = 0.01
"""Larger noise comes from rows that changed places, and excuses nothing."""
PADDING_NOISE = 1e-5
"""Padding rows that went through layers, as masks do, differ from each other by rounding errors."""
STAND_IN = 0.1
"""How far, as a share of a column's largest value, a box may lie from the one that it has replaced."""


class _List(NamedTuple):
    """Outputs that have one row per detection. Their first `depth` axes number the images and then the rows."""

    names: Tuple[str, ...]
    depth: int

    def table(self, arrays: Arrays) -> np.ndarray:
        """Join the outputs as [images, rows, columns]"""
        *images, rows = arrays[self.names[0]].shape[: self.depth]
        parts = (arrays[name].reshape(int(np.prod(images)), rows, self.width(arrays[name])) for name in self.names)
        return np.concatenate([part.astype(np.float64) for part in parts], 2)

    def kinds(self, want: Arrays) -> np.ndarray:
        """Return for each column BOX, MASK, or OTHER, as a score or a class is."""
        arrays = [want[name] for name in self.names]
        kinds = [BOX if _is_boxes(array) else MASK if self.width(array) > 8 else OTHER for array in arrays]
        return np.repeat(kinds, list(map(self.width, arrays)))

    def width(self, array: np.ndarray) -> int:
        return int(np.prod(array.shape[self.depth :]))

    def columns(self, want: Arrays) -> Iterator[Tuple[str, slice]]:
        ends = np.cumsum([0, *(self.width(want[name]) for name in self.names)])
        return zip(self.names, map(slice, ends, ends[1:]))

    def fits(self, got: Arrays, want: Arrays) -> bool:
        """Tell whether both sides have the same shapes, but for the number of rows."""

        def frame(array: np.ndarray) -> object:
            return array.ndim, array.dtype.kind == "f", array.shape[: self.depth - 1], array.shape[self.depth :]

        same_rows = len({got[name].shape[: self.depth] for name in self.names}) == 1
        return same_rows and all(frame(got[name]) == frame(want[name]) for name in self.names)

    def limits(self, want: Arrays, tolerance: Tolerance, noise: Mapping[str, Noise]) -> np.ndarray:
        def limit(values: np.ndarray, moves: float) -> np.ndarray:
            if values.ndim == self.depth + 1 and 4 < values.shape[-1] <= 8:  # Classes, scores and boxes in one tensor.
                return np.stack([limit(column, moves) for column in np.moveaxis(values, -1, 0)], -1)
            allowed = allowance(values, tolerance) + NOISE_FACTOR * moves * scale_of(values)
            return allowed.clip(max=0.49) if (values == np.round(values)).all() else allowed  # Classes come as floats.

        moves = {name: found.largest for name, found in noise.items() if found.largest <= MOST_NOISE}
        return self.table({name: limit(want[name], moves.get(name, 0)) for name in self.names})


def _is_boxes(array: np.ndarray) -> bool:
    return array.ndim > 1 and array.shape[-1] == 4


def _lists(want: Arrays) -> List[_List]:
    """Group the outputs by their boxes, or by rows that hold a box and more, or by the output of the highest rank."""
    boxes = sorted(filter(_is_boxes, want.values()), key=np.ndim)
    boxes = boxes or sorted((x for x in want.values() if x.ndim > 2 and 4 < x.shape[-1] <= 8), key=np.ndim)[:1]
    lists, left = [], {name: value for name, value in want.items() if value.ndim}
    for lead in boxes or sorted(left.values(), key=lambda array: (array.ndim, array.size))[-1:]:
        depth = max(lead.ndim - 1, 1)
        names = tuple(name for name, value in left.items() if value.shape[:depth] == lead.shape[:depth])
        if names:
            lists.append(_List(names, depth))
            left = {name: value for name, value in left.items() if name not in names}
    return lists


def _filled(rows: np.ndarray) -> int:
    """Count the rows before the padding: a closing run of equal rows, or one row that is mostly 0 or -1."""
    if not len(rows):
        return 0
    rounding = PADDING_NOISE * np.maximum(np.abs(finite(rows[-1])), 1e-3)
    differing = np.nonzero([(errors(row, rows[-1]) > rounding).any() for row in rows])[0]
    start = int(differing[-1]) + 1 if len(differing) else 0
    return start if len(rows) - start > 1 or np.isin(rows[-1], (0, -1)).mean() > 0.6 else len(rows)


def count_detections(want: Arrays) -> int:
    """Count the rows of the emptiest list: the proposals of a first stage are no proof of the second."""
    return min((sum(map(_filled, found.table(want))) for found in _lists(want)), default=0)


def row_rules(
    want: Arrays, tolerance: Tolerance, noise: Mapping[str, Noise]
) -> List[Tuple[int, Dict[str, np.ndarray], np.ndarray]]:
    """For a check in another language, give each list's depth, its outputs' allowed errors, and each image's count."""
    rules = []
    for found in _lists(want):
        limits = found.limits(want, tolerance, noise)
        allowed = {name: limits[..., columns].reshape(want[name].shape) for name, columns in found.columns(want)}
        rules.append((found.depth, allowed, np.array([_filled(rows) for rows in found.table(want)], np.int64)))
    return rules


def _match(got: np.ndarray, want: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Return for each row of `want` the row of `got` that agrees with it, or -1. Each row is used once."""
    partners, free = np.full(len(want), -1), np.ones(len(got), bool)
    for index, row in enumerate(want):
        fits = np.flatnonzero(free)
        for columns in (slice(4), slice(None)):  # The first columns rule out most rows, which spares comparing masks.
            gap = errors(got[fits, columns], row[columns])
            agrees = (gap <= allowed[index, columns]).all(axis=1)
            fits, gap = fits[agrees], gap[agrees]
        if len(fits):
            partners[index] = fits[np.argmin(gap.sum(axis=1))]
            free[partners[index]] = False
    return partners


def _sorted_columns(images: Sequence[np.ndarray], possible: np.ndarray, fewest_steps: int) -> np.ndarray:
    """Return the columns by which the reference may be sorted, best first."""
    rows = np.concatenate([rows[:, possible] for rows in images])
    steps = np.concatenate([np.diff(rows[:, possible], axis=0) for rows in images])
    falls = (steps <= 0).all(axis=0) & ((steps < 0).sum(axis=0) >= fewest_steps)
    return possible[falls & (rows != np.round(rows)).any(axis=0)]


class _Outcome:
    def __init__(self, columns: int) -> None:
        self.gaps = np.zeros(columns)
        """The largest error of each column, among matched rows."""
        self.drift = 0
        """The largest difference between the two sides' numbers of detections in one image."""
        self.matched, self.total, self.flaw = 0, 0, ""

    def passes(self, tolerance: Tolerance) -> bool:
        return not self.flaw and self.total - self.matched <= int(tolerance.detections * self.total)


def _judge(
    ours: np.ndarray, theirs: np.ndarray, limits: np.ndarray, kinds: np.ndarray, tolerance: Tolerance
) -> _Outcome:
    outcome, lost, weight = _Outcome(theirs.shape[2]), 0.0, 0.0
    images = [rows[: _filled(rows)] for rows in theirs] or [np.zeros((0, theirs.shape[2]))]
    keys = _sorted_columns(images, np.flatnonzero(kinds == OTHER), 1)
    scores = _sorted_columns(images, keys, FEWEST_SORTED)[:1]
    for a, b, kept, allowed in zip(ours, theirs, images, limits):
        m, n = _filled(a), len(kept)
        partners = _match(a[:m], kept, allowed)
        (found,) = np.nonzero(partners >= 0)
        extra = np.delete(a[:m], partners[found], 0)
        outcome.gaps = np.maximum(outcome.gaps, largest(errors(a[partners[found]], b[found]), 0))
        outcome.matched += len(found)
        outcome.total += max(m, n)
        outcome.drift = max(outcome.drift, abs(m - n))
        if not len(scores) and tolerance.detections < 0.05:  # Rows may swap with their neighbours only.
            outcome.matched -= int((abs(partners[found] - found) > max(3, n // 4)).sum())
        if len(found) and not _is_in_order(a[:m], partners[found], scores if len(scores) else keys, allowed):
            outcome.flaw = "they are not in the reference's order"
        for score in scores:
            lost += _lost_score(extra, kept, partners, allowed, score)
            weight += np.abs(kept[:, score]).sum()
        if (
            m
            and n
            and (partners[0] < 0 or 0 not in partners)
            and not _share_the_best(a[:m], kept, allowed[0], keys, kinds)
        ):
            outcome.flaw = "the best one is missing"
        if np.isfinite(b).all() and not np.isfinite(extra).all():
            outcome.flaw = "one is NaN or infinite"
        if m < len(a) and n < len(b):
            same_padding = bool((errors(a[-1], b[-1]) <= allowed[-1]).all())
        else:
            same_padding = abs(len(a) - len(b)) <= tolerance.detections * len(b)
        if not same_padding:
            outcome.flaw = "the rows after them differ"
    if abs(ours.shape[1] - theirs.shape[1]) > outcome.drift:
        outcome.flaw = "the rows after them differ"
    if outcome.passes(tolerance) and not lost <= tolerance.detections * weight:
        outcome.flaw = "the others are among the strongest"
    return outcome


def _is_in_order(rows: np.ndarray, places: np.ndarray, keys: np.ndarray, allowed: np.ndarray) -> bool:
    """Tell whether the rows are sorted by a column that the reference is sorted by, or else roughly follow it."""
    if len(keys):
        rises = rows[:, keys] - np.minimum.accumulate(rows[:, keys], axis=0)
        return not (rises > 2 * allowed[:, keys].max(axis=0)).any(axis=0).all()
    return len(places) < 3 or np.corrcoef(places, np.arange(len(places)))[0, 1] > 0.25


def _share_the_best(
    got: np.ndarray, want: np.ndarray, allowed: np.ndarray, keys: np.ndarray, kinds: np.ndarray
) -> bool:
    """Tell whether each side has a row near the other's first. Nothing suppresses that one, unless all scores tie."""
    if len(keys) and (want[0, keys] - want[-1, keys] <= 2 * allowed[keys]).all():
        return True
    near = _nearby(want, allowed)
    near[keys] = near[kinds == MASK] = np.inf
    return all((errors(rows, first) <= near).all(axis=1).any() for rows, first in ((got, want[0]), (want, got[0])))


def _nearby(want: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Return how far a row may lie from one that it stands in for."""
    return allowed + STAND_IN * largest(np.abs(want), 0) * (want != np.round(want)).any(axis=0)


def _lost_score(extra: np.ndarray, want: np.ndarray, partners: np.ndarray, allowed: np.ndarray, score: int) -> float:
    """Add up the scores of unmatched rows, but for those that a near twin replaces: either may suppress the other."""
    (missing,) = np.nonzero(partners < 0)
    near = _nearby(want, allowed[missing])
    near[:, score] = 2 * allowed[missing, score]
    twins = _match(extra, want[missing], near)
    sums = np.abs(want[missing[twins < 0], score]).sum(), np.abs(np.delete(extra, twins[twins >= 0], 0)[:, score]).sum()
    return float(np.max(sums))


def compare_detections(
    subject: str, got: Arrays, want: Arrays, tolerance: Tolerance, noise: Mapping[str, Noise]
) -> Dict[str, Comparison]:
    """Compare the outputs that hold rows or their count. The others are left to the usual rules."""

    def judged(found: _List) -> _Outcome:
        limits = found.limits(want, tolerance, noise)
        return _judge(found.table(got), found.table(want), limits, found.kinds(want), tolerance)

    def parted(found: _List) -> List[_List]:
        """Proposals and detections may be equally many. Each other output then goes with the boxes that it follows."""
        parts = {name: [name] for name in found.names if _is_boxes(want[name])}
        if len(parts) < 2 or judged(found).passes(tolerance):
            return [found]
        for name in (name for name in found.names if name not in parts):
            parts[max(parts, key=lambda lead: judged(_List((lead, name), found.depth)).matched)].append(name)
        return [_List(tuple(names), found.depth) for names in parts.values()]

    results, lists = {}, _lists(want)
    others = [name for name in want if not any(name in found.names for found in lists)]
    for found in (part for whole in lists if whole.fits(got, want) for part in parted(whole)):
        outcome = judged(found)
        passed, unmatched = outcome.passes(tolerance), outcome.total - outcome.matched
        note = f"{outcome.matched} of {outcome.total} detections matched" + (outcome.flaw and f"; {outcome.flaw}")
        for name, columns in found.columns(want):
            error, scale = float(largest(outcome.gaps[columns])), scale_of(want[name]) or 1.0
            results[name] = Comparison(subject, name, passed, error, error / scale, 1.0, unmatched, outcome.total, note)
        for name in others:
            is_count = want[name].shape == got[name].shape and want[name].size == len(found.table(want))
            if is_count and (want[name] == np.round(want[name])).all():
                error = float(largest(errors(got[name], want[name])))
                if error > 0.49 and not (name in results and results[name].passed):
                    fits = round(min(error, 1e9)) <= outcome.drift
                    note = "differs by the unmatched detections" if fits else f"the count is off by {error:g}"
                    results[name] = Comparison(subject, name, fits, min(error, 1e9), note=note)
    return results


def in_order_of(moved: Arrays, want: Arrays) -> Dict[str, np.ndarray]:
    """Sort a second run's detections as the first's, to measure noise by. A row without a partner shows none."""
    results = dict(moved)
    for found in (found for found in _lists(want) if found.fits(moved, want)):
        rows = found.table(want)
        for ours, own, allowed in zip(found.table(moved), rows, found.limits(want, TOLERANCES["tf32"], {})):
            partners = _match(ours, own, allowed)
            own[partners >= 0] = ours[partners[partners >= 0]]
        for name, columns in found.columns(want):
            results[name] = rows[..., columns].reshape(want[name].shape).astype(want[name].dtype)
    return results
