"""--io-layout uff for an SSD: `Input` takes the scaled image, and `NMS` and `NMS_1` give the graph's own detections."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import NamedTuple

import numpy as np

from migrate.errors import InputError
from migrate.events import Log
from migrate.frontends.model import engine_name
from migrate.frontends.ssd.responses import Ascent, SsdModel
from migrate.frontends.ssd.structure import (
    TRIAL_ERRORS,
    TRIAL_SIZES,
    Ssd,
    Trial,
    measure,
    outline,
    pixel_range,
    trial_image,
)
from migrate.frontends.tensorflow.graph import Ref, TfGraph
from migrate.frontends.tensorflow.library import tf, v1
from migrate.frontends.tensorflow.nodes import make_node, replaced, with_nodes
from migrate.frontends.tensorflow.prepare import prepare
from migrate.frontends.tensorflow.safety.allowed import called_nodes
from migrate.frontends.tensorflow.source import Source
from migrate.frontends.tensorflow.tf_model import TfModel
from migrate.options import Options

INPUT, ROWS, COUNT = "Input", "NMS", "NMS_1"
OUTPUTS = (ROWS, COUNT, "MarkOutput_0")
SCOPE = "uff_bindings"


class _Detections(NamedTuple):
    boxes: Ref
    scores: Ref
    classes: Ref
    number: Ref
    rows: int
    offset: int
    """What to add to a class, so that it counts the background as NMS_TRT did."""


class _Edited(NamedTuple):
    source: Source
    ascent: Ascent
    pixel_range: tuple[float, float] | None


def with_old_bindings(source: Source, options: Options, log: Log) -> TfModel:
    """Prepare a model. An SSD gets its old bindings, unless the user names tensors of the graph itself."""
    names = {*map(engine_name, options.input_ranges()), *map(engine_name, options.output_names())}
    own = {*(node.name for node in source.graph.node), *source.inputs, *source.outputs, *source.aliases}
    if any("NonMaxSuppression" in node.op for node in called_nodes(source.graph)):
        if names <= {INPUT, *OUTPUTS} - own:
            if (edited := _edited(source, options, log)) is not None:
                model = prepare(edited.source, replace(options, outputs=[ROWS, COUNT], pins=None), log)
                model.inputs[0].pixel_range = edited.pixel_range
                return SsdModel(**{key.name: getattr(model, key.name) for key in fields(model)}, ascent=edited.ascent)
        elif not options.output_names() and outline(TfGraph.of(source.graph)):
            log.note("--input keeps the graph's own bindings. Without it, an SSD gets Input, NMS and NMS_1.")
    return prepare(source, options, log)


def _edited(source: Source, options: Options, log: Log) -> _Edited | None:
    try:
        model = prepare(source, replace(options, inputs=None, outputs=()), Log())
    except InputError:  # It is raised again for the model as it is.
        return None
    if len(model.inputs) != 1 or model.state or (found := outline(model.graph)) is None:
        return None
    image, cut = Ref(model.placeholders[model.inputs[0].name]), found.network_input
    try:
        trial, pixels = Trial(model), trial_image(model)
        ssd = measure(found, trial, {image: pixels})
        if ssd is None or (detections := _detections(model, ssd, trial, {image: pixels})) is None:
            return None
        whole = trial.run([cut, *detections[:4]], {image: pixels})
        # The clipping window comes from the image's size, so a blank image stays in the graph.
        blank = np.zeros(whole[cut].shape, pixels.dtype)
        again = trial.run(detections[:4], {image: blank, cut: whole[cut]})
        other = trial.run([cut], {image: trial_image(model, TRIAL_SIZES[1])})[cut]
    except TRIAL_ERRORS:
        return None
    if not all(np.allclose(again[ref], whole[ref], atol=1e-4) for ref in again):
        log.warn("This SSD keeps its own bindings: its detections need the image as it was before scaling.")
        return None
    sizes = [a if a == b else None for a, b in zip(whole[cut].shape[1:], other.shape[1:], strict=True)]
    batch = (model.inputs[0].declared or [-1])[0]
    span = pixel_range(model, cut)
    scaling = "with pixels from {:g} to {:g}".format(*span) if span else "so it takes the image as the graph scaled it"
    log.note(
        f"This is an SSD, and it gets the bindings of its UFF engine. {INPUT!r} stands for {cut.short!r}, {scaling}. "
        f"{ROWS!r} holds {detections.rows} rows of image, class, score, x1, y1, x2, y2, and {COUNT!r} their number. "
        f"--input {model.inputs[0].name}=SHAPE keeps the graph's own bindings."
    )
    graph = _rebound(model, image, cut, [batch if batch > 0 else None, *sizes], detections)
    inputs, outputs = ({name: f"{SCOPE}/{name}" for name in names} for names in ([INPUT], [ROWS, COUNT]))
    ascent = Ascent(trial, cut, ssd.scores, span or (float(other.min()), float(other.max())), image)
    return _Edited(Source(source.kind, graph, inputs, outputs), ascent, span)


def _detections(model: TfModel, ssd: Ssd, trial: Trial, fed: Mapping[Ref, np.ndarray]) -> _Detections | None:
    """Tell the outputs apart by what they hold when every anchor scores high for the first class only."""
    planted = np.zeros_like(trial.run([ssd.scores], fed)[ssd.scores])
    planted[:, :, 0] = np.linspace(0.9999, 0.999, planted.shape[1])
    after = model.graph.downstream(ssd.suppressors)
    got = trial.run({ref for ref in model.results.values() if ref.node in after}, {**fed, ssd.scores: planted})
    counts = [ref for ref, value in got.items() if value.ndim == 1 and value[0] >= 1]
    if len(counts) != 1:
        return None
    rows = {ref: value[0, : int(got[counts[0]][0])] for ref, value in got.items() if value.ndim > 1}
    scores = [ref for ref, x in rows.items() if x.ndim == 1 and np.isin(x, planted[0, :, 0]).all()]
    classes = [ref for ref, x in rows.items() if x.ndim == 1 and set(x.tolist()) in ({0}, {1})]
    boxes = [ref for ref, x in rows.items() if x.shape[1:] == (4,) and x[:, 2:].all()]
    if not len(boxes) == len(scores) == len(classes) == 1:
        return None
    offset = ssd.has_background - int(rows[classes[0]][0])
    return _Detections(boxes[0], scores[0], classes[0], counts[0], got[scores[0]].shape[1], offset)


def _rebound(model: TfModel, image: Ref, cut: Ref, shape: list[int | None], found: _Detections) -> v1.GraphDef:
    """Return the graph with the new input and outputs. Unused rows have the class -1, as NMS_TRT's had."""
    with tf.Graph().as_default() as added, v1.name_scope(SCOPE):
        scaled = v1.placeholder(model.graph.dtype(cut), shape, INPUT)
        blank = tf.cast(tf.fill(tf.shape(scaled), 0.0), model.graph.dtype(image))
        given = {ref: v1.placeholder(model.graph.dtype(ref)) for ref in found[:4]}
        boxes, scores, classes, count = (tf.cast(x, tf.float32) for x in given.values())
        boxes, column = tf.reshape(boxes, [-1, found.rows, 4]), [-1, found.rows, 1]
        filled = tf.cast(np.arange(found.rows, dtype=np.float32)[:, None] < tf.reshape(count, [-1, 1, 1]), tf.float32)
        index = tf.reshape(tf.cast(tf.range(tf.shape(scaled)[0]), tf.float32), [-1, 1, 1])
        columns = [
            tf.tile(index, [1, found.rows, 1]),
            (tf.reshape(classes, column) + (found.offset + 1)) * filled - 1,
            tf.reshape(scores, column) * filled,
            tf.gather(boxes, [1, 0, 3, 2], axis=2) * filled,
        ]
        tf.reshape(tf.concat(columns, 2), [-1, 1, found.rows, 7], ROWS)
        tf.reshape(tf.cast(count, tf.int32), [-1, 1, 1, 1], COUNT)
    joins = {x.op.name: ref for ref, x in given.items()} | {image.node: Ref(blank.op.name)}
    joins[cut.node] = Ref(scaled.op.name)
    types = {x.op.name: x.dtype for x in given.values()} | {image.node: blank.dtype, cut.node: scaled.dtype}
    graph = with_nodes(model.graph_def, [*model.graph_def.node, *added.as_graph_def().node])
    return replaced(graph, {name: [make_node(name, "Identity", ref, T=types[name])] for name, ref in joins.items()})
