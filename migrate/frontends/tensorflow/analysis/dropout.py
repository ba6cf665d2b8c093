"""Recognise dropout: a random mask that keeps a share of a tensor, beside a division by that share."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from migrate.frontends.tensorflow.analysis.scalars import Scalars
from migrate.frontends.tensorflow.graph import SELECTS, SWITCHES, Ref, TfGraph, TfNode
from migrate.frontends.tensorflow.variables import target_of

UNIFORM = ("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2")
SCALING = ("Mul", "RealDiv", "Div")
TRIAL_SHARE = 0.3
"""Stands for a rate that is fed, to see whether the factor follows it."""


@dataclass
class Dropout:
    mask: TfNode
    noise: TfNode
    share: Ref
    is_kept: bool
    """Whether `share` is the share that stays, and not the rate."""
    readers: list[TfNode]
    """The nodes that turn the mask into a factor, or select with it."""
    members: set[str]
    """The nodes through which the share acts."""

    def kept(self, scalars: Scalars) -> float | None:
        share = scalars(self.share)
        return share if share is None or self.is_kept else 1 - share


def find_dropout(graph: TfGraph, mask: TfNode) -> Dropout | None:
    """Return the dropout whose mask this node computes."""
    if mask.op == "Floor" and (total := graph.source_of(mask.inputs[0])).op in ("Add", "AddV2"):
        pairs, is_kept, readers = [total.inputs, total.inputs[::-1]], True, [mask]
    elif mask.op in ("GreaterEqual", "Greater", "Less", "LessEqual"):
        total, pairs, is_kept = mask, [mask.inputs, mask.inputs[::-1]], mask.op.startswith("Less")
        readers = list(graph.consumers.get(mask.name, ()))
    else:
        return None
    for swapped, (noise, share) in enumerate(pairs):
        if (source := _uniform(graph, noise)) is None:
            continue
        found = Dropout(mask, source, share, is_kept != (bool(swapped) and total is mask), [], {total.name})
        trial = Scalars(graph, {}, TRIAL_SHARE)
        kept = found.kept(trial)
        for reader in readers if kept is not None and 0 < kept <= 1 else ():
            factors = _factors(graph, reader, trial)
            if scaling := {name for name, factor in factors if math.isclose(factor * (kept or 0), 1, rel_tol=2e-3)}:
                found.readers.append(reader)
                found.members |= scaling
        if found.readers or kept == 1:
            found.readers = found.readers or readers
            return found
    return None


def is_fresh(graph: TfGraph, dropout: Dropout) -> bool:
    """Tell whether each call draws another mask. With a constant or fed seed, the mask is part of the model."""
    sources = graph.upstream(dropout.noise.inputs[1:3]).values()
    advanced = {target_of(graph, node).name for node in graph.nodes.values() if node.op == "AssignVariableOp"}
    return dropout.noise.op == "RandomUniform" or any(
        node.op.startswith(("Random", "Rng", "StatefulUniform")) or node.name in advanced for node in sources
    )


def _uniform(graph: TfGraph, ref: Ref) -> TfNode | None:
    """Return the source of noise in [0, 1), perhaps behind the scaling by constants that tf.random.uniform adds."""
    node = graph.source_of(ref, *SWITCHES)
    for ops in (("Add", "AddV2"), ("Mul",)):
        node = graph.source_of(node.inputs[0]) if node.op in ops else node
    is_unit = node.op in UNIFORM and all(Scalars(graph, {node.name: end})(ref) == end for end in (0.0, 1.0))
    return node if is_unit else None


def is_zero(graph: TfGraph, ref: Ref) -> bool:
    node = graph.source_of(ref)
    return node.op == "ZerosLike" or ((value := node.constant()) is not None and not value.any())


def _factors(graph: TfGraph, reader: TfNode, trial: Scalars) -> Iterator[tuple[str, float]]:
    """Yield the scalar factors just before and after the place where the mask is applied, each with its node."""
    if reader.op in SELECTS and is_zero(graph, reader.inputs[2]):
        products = [reader]
    elif reader.op in ("Floor", "Cast"):
        products = [node for node in graph.consumers.get(reader.name, ()) if node.op in SCALING]
    else:
        return
    for product in products:
        before = (graph.source_of(ref, *SWITCHES) for ref in product.inputs)
        for node in (product, *before, *graph.consumers.get(product.name, ())):
            for position, ref in enumerate(node.inputs if node.op in SCALING else ()):
                if (value := trial(ref)) and (node.op == "Mul" or position):
                    yield node.name, value if node.op == "Mul" else 1 / value
