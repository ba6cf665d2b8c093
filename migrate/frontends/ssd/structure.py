"""Find an SSD's parts by what they are connected to and by what they compute, never by name."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from migrate.frontends.tensorflow.cut import CutGraph, cut
from migrate.frontends.tensorflow.graph import Ref, TfGraph, TfNode, callees, depth_first
from migrate.frontends.tensorflow.library import imported, session, tf, v1
from migrate.frontends.tensorflow.reference import runnable
from migrate.frontends.tensorflow.safety import allowed

CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")
READS_SHAPE = ("Shape", "ShapeN", "Size", "Rank")
SELECTS = ("Identity", "Reshape", "ExpandDims", "Squeeze", "Slice", "StridedSlice")
DECODES = (*SELECTS, "Add", "AddV2", "Sub", "Mul", "RealDiv", "Pack", "ConcatV2", "Transpose")
TRIAL_SIZES = (320, 384)


@dataclass(frozen=True)
class Ssd:
    network_input: Ref
    """The resized and scaled image, which the first layer reads."""
    boxes: Ref
    """The decoded box of each anchor: ymin, xmin, ymax, xmax."""
    scores: Ref
    """[images, anchors, classes], without the background."""
    has_background: bool
    anchors: np.ndarray
    """[anchors, 4]: xmin, ymin, xmax, ymax, as NVIDIA's plugins have them."""
    variances: list[float]
    """For x, y, width and height."""
    suppressors: list[str]


class Trial:
    """A session in which any tensor of a model can be fed or fetched."""

    def __init__(self, model: CutGraph, graph: v1.GraphDef | None = None) -> None:
        graph = model.graph_def if graph is None else graph
        if not model.options.allow_code:
            allowed.refuse_side_effects(graph)
        self.session = session(imported(runnable.mend(graph, runnable.ALWAYS)[0]))

    def run(self, wanted: Iterable[Ref], fed: Mapping[Ref, Any]) -> dict[Ref, np.ndarray]:
        refs = list(wanted)
        values = self.session.run(list(map(str, refs)), {str(ref): value for ref, value in fed.items()})
        return dict(zip(refs, values, strict=True))


TRIAL_ERRORS = (tf.errors.OpError, ValueError)


@dataclass(frozen=True)
class Outline:
    """The tensors that may be an SSD's parts, going by the edges alone."""

    network_input: Ref
    heads: list[Ref]
    boxes: list[Ref]
    scores: list[Ref]
    logits: list[Ref]
    suppressors: list[str]


def outline(graph: TfGraph) -> Outline | None:
    """Look for layers, then a box decoder and a score function, then a suppression with no layer after it."""
    suppressors = [node.name for node in graph.nodes.values() if any(_suppressions(graph, node))]
    layers = [node for node in graph.nodes.values() if node.op in CONVOLUTIONS]
    if not suppressors or not layers or graph.downstream(suppressors) & {node.name for node in layers}:
        return None
    network = graph.upstream(Ref(node.name) for node in layers)
    computed = graph.downstream((node.name for node in layers), lambda node: node.op not in READS_SHAPE)
    tail = {n: node for n, node in graph.upstream(map(Ref, suppressors)).items() if n in computed and n not in network}
    growths = [name for name, node in tail.items() if node.op == "Exp"]
    squashes = [name for name, node in tail.items() if node.op in ("Sigmoid", "Softmax")]

    def before_layers(node: TfNode) -> Ref:
        ref = node.inputs[0]
        while (source := graph.nodes[ref.node]).op in ("Identity", "Pad", "PadV2", "MirrorPad", "Transpose"):
            ref = source.inputs[0]
        return ref

    def after(starts: Collection[str], ops: Collection[str]) -> list[Ref]:
        found = graph.downstream(starts, lambda node: node.op in ops and node.name in tail)
        return [Ref(name) for name in graph.nodes if name in found]

    def is_head(name: str) -> bool:
        return graph.nodes[name].op in ("ConcatV2", "BiasAdd", *CONVOLUTIONS)

    def sources(name: str) -> list[str]:
        return [] if is_head(name) else [ref.node for ref in graph.nodes[name].inputs if ref.node in computed]

    firsts = {before_layers(node) for node in layers if node.inputs[0].node not in computed}
    if len(firsts) != 1 or not growths or not squashes:
        return None
    heads, logits = ([Ref(n) for n in depth_first(ends, sources) if is_head(n)] for ends in (growths, squashes))
    return Outline(firsts.pop(), heads, after(growths, DECODES), after(squashes, SELECTS), logits, suppressors)


def measure(found: Outline, trial: Trial, fed: Mapping[Ref, np.ndarray]) -> Ssd | None:
    """Pick the parts by their shapes. Heads of zeros then decode to the anchors, and ones show the variances."""
    values = trial.run({*found.heads, *found.boxes, *found.scores, *found.logits}, fed)
    images = len(next(iter(fed.values())))
    shapes = {ref: value.shape for ref, value in values.items() if value.ndim > 2 and len(value) == images}
    boxes = next((ref for ref in found.boxes if shapes.get(ref, ())[2:] in ((4,), (1, 4))), None)
    if boxes is None:
        return None
    fitting = [ref for ref in found.scores if shapes.get(ref, ())[:-1] == shapes[boxes][:2]]
    if not fitting:
        return None
    scores = min(reversed(fitting), key=lambda ref: shapes[ref][2])

    def decoded(offset: float) -> np.ndarray:
        heads = {ref: np.full_like(values[ref], offset) for ref in found.heads}
        return trial.run([boxes], {**fed, **heads})[boxes][0].reshape(-1, 4)[:, [1, 0, 3, 2]].astype(np.float64)

    anchors, moved = decoded(0), decoded(1)
    sizes, shifts = anchors[:, 2:] - anchors[:, :2], (moved - anchors).reshape(-1, 2, 2).mean(1)
    with np.errstate(all="ignore"):
        each = np.concatenate([shifts / sizes, np.log((moved[:, 2:] - moved[:, :2]) / sizes)], 1)
    variances = np.median(each, 0)
    if not np.allclose(each, variances, rtol=0.01):  # Another decoder, such as YOLO's.
        return None
    unused = sum(values[ref].size for ref in {*found.heads, *found.logits}) - values[boxes].size - values[scores].size
    return Ssd(found.network_input, boxes, scores, unused > 0, anchors, variances.tolist(), found.suppressors)


def trial_image(model: CutGraph, size: int = TRIAL_SIZES[0]) -> np.ndarray:
    """Return random pixels for the model's input, with this size wherever it declares none."""
    declared = model.inputs[0].declared or [-1, -1, -1, 3]
    shape = [given if given > 0 else usual for given, usual in zip(declared, (1, size, size, 3), strict=True)]
    return np.random.default_rng(0).integers(0, 256, shape).astype(model.inputs[0].dtype)


def pixel_range(model: CutGraph, scaled: Ref) -> tuple[float, float] | None:
    """Return what the graph makes of black and of white, if that is the same for all channels."""
    if len(model.inputs) != 1 or model.inputs[0].dtype != np.uint8:
        return None
    image = Ref(model.placeholders[model.inputs[0].name])
    try:
        trial = Trial(model, cut(model.graph_def, model.graph, [scaled], [], {}))
        ends = [trial.run([scaled], {image: np.full_like(trial_image(model), level)})[scaled] for level in (0, 255)]
    except TRIAL_ERRORS:
        return None
    black, white = (round(float(x.mean(dtype=np.float64)), 4) for x in ends)
    return (black, white) if black < white and all(np.ptp(x) < 1e-3 for x in ends) else None


def _suppressions(graph: TfGraph, node: TfNode, depth: int = 4) -> Iterator[tuple[TfGraph, TfNode]]:
    """Yield the suppression ops that a node is or calls, each with the graph that holds it."""
    if "NonMaxSuppression" in node.op:
        yield graph, node
    for name in callees(node.proto) if graph.functions and depth else ():
        if name in graph.functions:
            body = graph.function(name)[0]
            for inner in body.nodes.values():
                yield from _suppressions(body, inner, depth - 1)


def thresholds(graph: TfGraph, ssd: Ssd) -> tuple[float | None, float | None]:
    """Return the graph's thresholds for the score and for the overlap, where they are constants."""
    body, node = next(_suppressions(graph, graph.nodes[ssd.suppressors[0]]))

    def numbers(refs: Iterable[Ref]) -> list[float]:
        found = (body.source_of(ref, "Enter").constant() for ref in refs)
        return [x.item() for x in found if x is not None and x.size == 1 and x.dtype.kind == "f" and np.isfinite(x)]

    first = 4 if node.op.startswith("Combined") else 3
    before = body.upstream(node.inputs[1:2], [ssd.scores] if body is graph else [])
    filters = [n.inputs[1] for n in before.values() if n.op == "Greater"]
    overlap = next(iter(numbers(node.inputs[first : first + 1])), node.attrs.get("iou_threshold"))
    return max(numbers([*filters, *node.inputs[first + 1 : first + 2]]), default=None), overlap
