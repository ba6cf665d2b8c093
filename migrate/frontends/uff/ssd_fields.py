"""Hold the fields of an SSD's plugins against its TensorFlow graph.

A field that describes the trained network must agree: the anchors, the variances, the classes, the score function and
the order of the inputs. The thresholds, topK and keepTopK choose among right detections, and are the user's to set.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from migrate.frontends.ssd.structure import Ssd
from migrate.frontends.uff.evaluate_plugins import PLUGINS, decode
from migrate.frontends.uff.graph import UffNode
from migrate.frontends.uff.plugin_fields import TF_CENTER, Grid, Nms

ROUNDED = ("minSize", "maxSize", "aspectRatios", "variance")


def _show(value: Any) -> str:
    return f"[{', '.join(map(_show, value))}]" if isinstance(value, list) else f"{value:.5g}"


def _differs(node: UffNode, field: str, given: Any, wanted: Any) -> str:
    return f"{field} of {node.op[1:]} is {_show(given)}, and the graph has {_show(wanted)}."


def _is_close(a: Any, b: Any) -> bool:
    return np.shape(a) == np.shape(b) and bool(np.allclose(a, b, rtol=1e-4, atol=1e-5))


def _is_rounding_of(given: Any, true: Any) -> bool:
    """Tell whether the numbers are the true ones with fewer decimals. Nearly every config has 0.33 for 0.3333."""

    def fits(a: float, b: float) -> bool:
        shorter = [cut(b * scale) / scale for cut in (round, math.floor) for scale in (100, 1000)]
        return abs(a - b) <= 0.02 * b and any(_is_close(a, number) for number in (b, *shorter))

    return np.shape(given) == np.shape(true) and all(map(fits, np.ravel(given), np.ravel(true)))


def _grid_fields(ssd: Ssd, is_rect: bool) -> dict[str, Any]:
    """Read GridAnchor_TRT's fields off the anchors. Return none of them if the anchors lie on no such grids."""
    centres, sizes = ssd.anchors.reshape(-1, 2, 2).mean(1), ssd.anchors[:, 2:] - ssd.anchors[:, :2]
    cells: list[np.ndarray] = []
    maps, start = [], 0
    while start < len(centres) and 1e-4 < centres[start].min() <= centres[start].max() < 0.51:
        width, height = (round(0.5 / x) for x in centres[start])
        each = int(np.cumprod(np.abs(centres[start:] - centres[start]).max(1) < 1e-5).sum())
        each = min(each, len(cells[1])) if len(cells) > 1 else each  # Two maps of one cell share their centre.
        maps += [height, width] if is_rect else [height]
        cells.append(sizes[start : start + each])
        start += width * height * each
    if start != len(centres) or len(cells) < 2 or len(cells[0]) != 3:
        return {}
    return {
        "numLayers": len(cells),
        "featureMapShapes": maps,
        "minSize": math.sqrt(cells[0][1].prod()),
        "maxSize": math.sqrt(cells[-1][0].prod()),
        "aspectRatios": [float(width / height) for width, height in cells[1][:-1]],
        "variance": ssd.variances,
    }


def grid_faults(node: UffNode, ssd: Ssd) -> tuple[list[str], dict[str, Any]]:
    """Return a sentence for each wrong field, and the graph's values for the fields that are only rounded."""
    grid, is_rect = Grid.of(node), node.op == "_GridAnchorRect_TRT"
    given = {
        "numLayers": len(grid.maps),
        "featureMapShapes": [size for sizes in grid.maps for size in sizes[: 1 + is_rect]],
        "minSize": grid.min_size,
        "maxSize": grid.max_size,
        "aspectRatios": grid.ratios,
        "variance": grid.variances,
    }
    other = {key: true for key, true in _grid_fields(ssd, is_rect).items() if not _is_close(given[key], true)}
    exact = {key: true for key, true in other.items() if key in ROUNDED and _is_rounding_of(given[key], true)}
    if faults := [_differs(node, key, given[key], true) for key, true in other.items() if key not in exact]:
        return faults, {}
    priors = np.concatenate(PLUGINS[node.op](replace(node, fields={**node.fields, **exact})), 2)
    return prior_faults(priors, ssd, f"minSize, maxSize, aspectRatios and featureMapShapes of {node.op[1:]}"), exact


def prior_faults(priors: np.ndarray, ssd: Ssd, origin: str) -> list[str]:
    if priors[0].size != 2 * ssd.anchors.size:
        return [f"{origin} give {priors[0].size // 8} anchors, and the graph has {len(ssd.anchors)}."]
    anchors, variances = priors[0].reshape(2, -1, 4)
    if (gap := np.abs(anchors - ssd.anchors).max()) > 1e-4:
        return [f"{origin} give anchors that lie up to {gap:.2g} of the image from the graph's."]
    if not np.allclose(variances, ssd.variances, rtol=1e-3):
        return [f"variance is {_show(variances[0].tolist())}, and the graph has {_show(ssd.variances)}."]
    return []


def nms_faults(
    node: UffNode, inputs: Sequence[np.ndarray], ssd: Ssd, boxes: np.ndarray, scores: np.ndarray
) -> Iterator[str]:
    """Yield a sentence for each wrong field, given NMS_TRT's inputs and TensorFlow's results for one batch."""
    nms, columns = Nms.of(node), scores.shape[2] + ssd.has_background
    variances, plain = np.tile(ssd.variances, (len(ssd.anchors), 1)), replace(nms, uses_variances=True)

    def agrees(a: np.ndarray, b: np.ndarray) -> bool:
        return bool(np.allclose(a, b, rtol=1e-2, atol=2e-3, equal_nan=True))

    def code_of(x: np.ndarray) -> int | None:
        for code in dict.fromkeys((nms.code, *range(TF_CENTER + 1))) if x.size == boxes.size else ():
            if agrees(decode(replace(plain, code=code), x[0].reshape(-1, 4), ssd.anchors, variances), boxes[0]):
                return code
        return None

    def needs_sigmoid(x: np.ndarray) -> bool | None:
        if x.size != scores[..., 0].size * columns:
            return None
        raw = x.reshape(len(scores), -1, columns)[..., int(ssd.has_background) :]
        return next((flag for flag in (True, False) if agrees(1 / (1 + np.exp(-raw)) if flag else raw, scores)), None)

    with np.errstate(all="ignore"):
        codes = {i: code for i, x in enumerate(inputs) if (code := code_of(x)) is not None}
        sigmoids = {i: flag for i, x in enumerate(inputs) if (flag := needs_sigmoid(x)) is not None}
    if not codes:
        yield "No input of NMS_TRT decodes to the graph's boxes: the layers or their weights differ."
    if not sigmoids:
        yield "No input of NMS_TRT gives the graph's scores, with confSigmoid or without."
    if not codes or not sigmoids:
        return
    order = [i if i in found else found[0] for i, found in zip(nms.order, ([*codes], [*sigmoids]), strict=False)]
    priors = [i for i in (nms.order[2], *range(len(inputs))) if inputs[i].shape[1:2] == (2,) and i not in order]
    background = nms.background if 0 <= nms.background < columns else -1
    for field, given, wanted in (
        ("inputOrder", nms.order, [*order, *(priors or nms.order[2:])[:1]]),
        ("numClasses", nms.classes, columns),
        ("backgroundLabelId", background, 0 if ssd.has_background else -1),
        ("confSigmoid", nms.sigmoid, sigmoids[order[1]]),
        ("codeType", nms.code, codes[order[0]]),
        ("shareLocation", nms.shared, 1),
        ("isNormalized", nms.normalised, 1),
        ("varianceEncodedInTarget", not nms.uses_variances and not _is_close(ssd.variances, [1] * 4), 0),
    ):
        if given != wanted:
            yield _differs(node, field, given, wanted)
