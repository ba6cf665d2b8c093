"""Workarounds for valid graphs that TensorRT-RTX 1.6 computes wrongly or cannot load."""

from __future__ import annotations

from rewrites.driver import Record, run_unchecked
from rewrites.ir.graph import Graph
from rewrites.ir.retrace import retrace
from rewrites.simplify.pieces import join_pieces
from rewrites.targets import chains
from rewrites.targets.rtx import biases, clips, deconvolutions, products, signs

WORKAROUNDS = [
    join_pieces,
    chains.break_gather_chains,
    products.lengthen_short_product,
    deconvolutions.ungroup_deconvolution,
    deconvolutions.undilate_deconvolution,
    deconvolutions.fill_deconvolution_gaps,
    deconvolutions.enlarge_deconvolution,
    clips.split_relu6,
    biases.keep_dense_bias,
    signs.keep_product_sign,
]


def workarounds(source: Graph) -> tuple[Graph, list[Record]]:
    """Return a guarded copy of the graph and what each workaround did, or the graph itself if none applies.

    Run this last: any other rewrite, and even a retrace, may fold a guard away or make a new affected pattern.
    """
    graph, records = run_unchecked(retrace(source), WORKAROUNDS)
    return graph if records else source, records
