"""Suppression by BatchedNMSDynamic_TRT, a stock plugin of TensorRT 8 and 10, where that is the same for all inputs.

Its sorts are stable and its comparisons strict, as TensorFlow's are. EfficientNMS_TRT is never used: it sees only the
best 5000 scores (2000 on a TX2), and the order of equal ones changes from run to run.

The node is a call of an ONNX function that holds its meaning in standard ops, so ONNX Runtime runs the same file.
"""

from __future__ import annotations

from dataclasses import asdict, replace

import numpy as np

from rewrites.driver import Outcome, Record, Rewrite, rewrite
from rewrites.ir.builder import Builder
from rewrites.ir.graph import Graph
from rewrites.ir.serialise import Function
from rewrites.ir.values import Node, Value
from rewrites.legalise.detections import Detections, Rule, rows_at
from rewrites.legalise.limits import LARGEST_K
from rewrites.legalise.steps import legalise
from rewrites.targets.fitting import fit
from rewrites.targets.rules import Target

PLUGIN, REMOVED_IN = "BatchedNMSDynamic_TRT", (11, 0)
MOST_CANDIDATES = 4096


def suppress_in_plugin(target: Target) -> Rewrite:
    """Return the rewrite, which takes one suppression: TensorRT 10 tells functions apart by their names alone."""

    def run(graph: Graph, record: Record) -> Graph:
        fitting = [node for node in graph.nodes if _fits(node)] if target.version < REMOVED_IN else []

        def replaced(node: Node) -> Outcome:
            if node is not fitting[-1]:
                return None
            results = _detections(node, target) if node.op == "Detect" else _picks(node, target)
            return dict(zip(node.outputs, results, strict=True))

        return rewrite("Detect", "Suppress", sweeps=1)(replaced).run(graph, record) if fitting else graph

    return Rewrite(suppress_in_plugin.__name__, run)


def _fits(node: Node) -> bool:
    if node.op == "Detect":
        rule = Rule(**node.attrs)
        # It gives a box that is out the score 0, and writes nothing if it has more rows than candidates.
        return rule.score_threshold >= 0 and rule.rows <= rule.candidates <= MOST_CANDIDATES
    if node.op != "Suppress" or node.attrs["sigma"]:
        return False
    n, overlap = node.inputs[1].shape[1], node.inputs[2].const
    is_fixed = overlap is not None and len(np.unique(overlap)) == 1
    return is_fixed and isinstance(n, int) and 1 < node.attrs["limit"] <= n <= LARGEST_K


def _detections(node: Node, target: Target) -> Detections:
    rule, scores = Rule(**node.attrs), node.inputs[1]
    return _call(node.x, scores.apply("Sigmoid") if rule.sigmoid else scores, replace(rule, sigmoid=False), target)


def _picks(node: Node, target: Target) -> tuple[Value, Value]:
    """The plugin gives no indices. So the boxes are sorted first, and it gets their places in that order as scores."""
    boxes, scores, overlap, _ = node.inputs
    n = scores.fixed(1)
    scores, order = scores.top_k(n)
    boxes = boxes.squeeze(0).gather(order) if boxes.shape[0] == 1 else rows_at(boxes, order)
    ranks = (scores > -np.inf).where(scores.like(np.arange(n, 0, -1)[None]), 0)
    rule = Rule(-1, False, False, 0.5, float(overlap.array().flat[0]), n, node.attrs["limit"])
    found = _call(boxes.unsqueeze(2), ranks.unsqueeze(2), rule, target).scores
    places = (n - found).minimum(n - 1).cast(np.int32)
    indices, picked = (x.apply("GatherElements", places, axis=1) for x in (order, scores))
    return indices, (found > 0).where(picked, -np.inf)


def _call(boxes: Value, scores: Value, rule: Rule, target: Target) -> Detections:
    inner, classes = Builder(), scores.fixed(2)
    given = [
        inner.input(name, np.float32, [size if isinstance(size, int) else "images" for size in x.shape])
        for name, x in (("given_boxes", boxes), ("given_scores", scores))
    ]
    body = Graph(inner, dict(zip(Detections._fields, inner.ops("Detect", given, asdict(rule), 4), strict=True)))
    fields = {
        "shareLocation": int(boxes.shape[2] == 1),
        "backgroundLabelId": rule.background,
        "numClasses": classes,
        "topK": rule.candidates,
        "keepTopK": rule.rows,
        "scoreThreshold": float(rule.score_threshold),
        "iouThreshold": float(rule.iou_threshold),
        "isNormalized": 1,
        "clipBoxes": int(rule.clips),
        "scoreBits": 16,
        "caffeSemantics": 1,
        "function": Function(fit(legalise(body), target)[0]),
    }
    return Detections(*boxes.builder.ops(PLUGIN, [boxes, scores], fields, 4))
