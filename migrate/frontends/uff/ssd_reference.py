"""Prove a UFF graph that ends in NMS_TRT against the TensorFlow SSD that it was made from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from google.protobuf.message import DecodeError

from migrate.errors import InputError, MismatchError, first_line
from migrate.frontends.model import Input, RejectedError
from migrate.frontends.ssd.responses import Ascent
from migrate.frontends.ssd.structure import TRIAL_ERRORS, Outline, Trial, measure, thresholds
from migrate.frontends.tensorflow.cut import cut, stand_in
from migrate.frontends.tensorflow.graph import Ref
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.tf_model import TfModel
from migrate.frontends.uff import feeds, ssd_fields
from migrate.frontends.uff.graph import ANCHORS, UNEDITED, Edge, UffNode, damaged
from migrate.frontends.uff.plugin_fields import Nms
from migrate.frontends.uff.subgraph import Subgraph
from migrate.validation.arrays import Tensors

WITHOUT_CONFIG = "The frozen graph alone gives the same bindings:  trt-migrate convert FROZEN_GRAPH --io-layout uff"


def unedited_graph(node: UffNode) -> v1.GraphDef:
    try:
        return v1.GraphDef.FromString(node.fields[UNEDITED])
    except (DecodeError, TypeError) as error:
        raise damaged(f"the TensorFlow graph that {node.name!r} carries is cut short") from error


class SsdReference:
    """TensorFlow runs the graph up to its decoded boxes and scores, and then suppresses with the plugin's settings."""

    name = "TensorFlow"

    def __init__(self, model: Subgraph, node: UffNode, frozen: TfModel, found: Outline) -> None:
        self.model, self.node, self.nms, self.frozen = model, node, Nms.of(node), frozen
        spec, start = model.inputs[0], counterpart(model, frozen, found)
        self.feed = {spec.name: np.random.default_rng(0).uniform(-1, 1, spec.range.min).astype(spec.dtype)}
        ends = [*found.heads, *found.logits, *found.boxes, *found.scores]
        graph, fed = cut(frozen.graph_def, frozen.graph, ends, [start], {}), stand_in(frozen.graph, start)
        try:
            ssd = measure(found, trial := Trial(frozen, graph), {Ref(fed): self._adapted(self.feed)})
        except TRIAL_ERRORS as error:
            raise InputError(
                f"TensorFlow cannot run the frozen graph with {spec.name}={spec.range}: {first_line(error)}",
                "Give the input the size that the graph resizes its images to.",
            ) from error
        if ssd is None:
            raise MismatchError("the frozen graph does not decode its boxes as NMS_TRT does.", "Convert it as it is.")
        self.ssd, self._ascent = ssd, Ascent(trial, Ref(fed), ssd.scores, spec.pixel_range or (-1, 1))
        self._reference = replace(
            frozen,
            graph_def=graph,
            inputs=[Input(spec.name, str(start), spec.dtype, None)],
            results={"boxes": ssd.boxes, "scores": ssd.scores},
            placeholders={spec.name: fed},
            unfrozen=None,
        ).reference()

    def check_fields(self, evaluate: Callable[[Sequence[Edge], Tensors], list[np.ndarray]]) -> None:
        """Refuse fields that disagree with the graph, make rounded ones exact, and report those that are a choice."""
        graph, log = self.model.graph, self.model.log
        grids = [node for node in self.model.order if node.op in ANCHORS]
        faults, exact = ssd_fields.grid_faults(grids[0], self.ssd) if len(grids) == 1 else ([], {})
        try:
            inputs, decoded = evaluate(self.node.inputs, self.feed), self._decoded(self.feed, None)
        except RejectedError as error:
            raise InputError(f"the model cannot run: {error}", "Check the shape of its input.") from error
        faults += ssd_fields.nms_faults(self.node, inputs, self.ssd, *decoded)
        if not faults and len(grids) != 1:
            source = graph.nodes[self.nms.pick(self.node.inputs)[2].node]
            faults += ssd_fields.prior_faults(self.nms.pick(inputs)[2], self.ssd, f"The priors in {source.name!r}")
        if faults:
            raise MismatchError("the SSD's plugins disagree with its TensorFlow graph.", *faults, WITHOUT_CONFIG)
        if exact:
            grids[0].fields.update(exact)
            log.note(f"{grids[0].op[1:]} has rounded numbers in {', '.join(exact)}. The graph's own are used.")
        score, overlap = thresholds(self.frozen.graph, self.ssd)
        for field, given, own in (
            ("confidenceThreshold", self.nms.score_threshold, score),
            ("nmsThreshold", self.nms.iou_threshold, overlap),
        ):
            if own is not None and abs(given - own) > 1e-6:
                log.warn(f"{field} is {given:g}, and the graph has {own:g}. The engine and its proof use {given:g}.")
        log.note(
            "The plugins' anchors, variances and classes agree with the graph. TensorFlow's boxes and scores are "
            f"suppressed as NMS_TRT does it: the best {self.nms.candidates} of each class (topK) compete, "
            f"{self.nms.rows} rows are kept (keepTopK), and boxes are clipped afterwards. "
            "The graph's own suppression may keep other boxes."
        )

    def run(self, feed: Tensors, inner: Sequence[str] = (), jitter: int | None = None) -> Tensors:
        boxes, scores = self._decoded(feed, jitter)
        table = np.zeros((len(boxes), 1, self.nms.rows, 7), np.float32)
        counts = np.zeros((len(boxes), 1, 1, 1), np.int32)
        for image in range(len(boxes)):
            rows = self._suppressed(boxes[image], scores[image])
            table[image, 0, :, :2], counts[image] = (image, -1), len(rows)
            table[image, 0, : len(rows), 1:] = rows
        return {name: (table, counts)[Edge.parse(tensor).port or 0] for name, tensor in self.model.outputs.items()}

    def strong_inputs(self) -> list[Tensors]:
        spec = self.model.inputs[0]
        shape = self._adapted({spec.name: np.zeros(spec.range.opt, np.float32)}).shape
        order = (0, 1, 2, 3) if shape == spec.range.opt else (0, 3, 1, 2)
        return [{spec.name: np.ascontiguousarray(x.transpose(order))} for x in self._ascent.images(shape)]

    def _adapted(self, feed: Tensors) -> np.ndarray:
        ((name, value),) = feed.items()
        return np.asarray(feeds.adapted(self.model.graph, self.model.graph.nodes[name], value))

    def _decoded(self, feed: Tensors, jitter: int | None) -> tuple[np.ndarray, np.ndarray]:
        found = self._reference.run(dict.fromkeys(feed, self._adapted(feed)), (), jitter)
        return found["boxes"].reshape(len(found["boxes"]), -1, 4)[..., [1, 0, 3, 2]], found["scores"]

    def _suppressed(self, boxes: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Return one image's rows of class, score and box, best first."""
        nms, parts = self.nms, []
        for label, column in enumerate(scores.T, self.ssd.has_background):
            best = np.argsort(-column, kind="stable")[: nms.candidates]
            overlap = min(max(nms.iou_threshold, 0), 1)
            kept = best[tf.image.non_max_suppression(boxes[best], column[best], nms.rows, overlap, nms.score_threshold)]
            parts.append(np.column_stack([np.full(len(kept), label), column[kept], boxes[kept].clip(0, 1)]))
        rows = np.concatenate(parts)
        return rows[np.argsort(-rows[:, 1], kind="stable")[: nms.rows]]


def counterpart(model: Subgraph, frozen: TfModel, found: Outline) -> Ref:
    """Return the tensor that the UFF graph's input replaced, going by a node that reads it in both graphs."""
    name = model.inputs[0].name
    for reader in model.graph.consumers[name]:
        twin, index = frozen.graph.nodes.get(reader.name), [edge.node for edge in reader.inputs].index(name)
        if twin is not None and reader.op != "_NMS_TRT" and len(twin.inputs) == len(reader.inputs):
            return twin.inputs[index]
    return found.network_input
