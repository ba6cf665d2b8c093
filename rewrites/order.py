"""The rewrites that run by default, in order."""

from __future__ import annotations

from rewrites import reshapes
from rewrites.driver import Rewrite
from rewrites.layout import choose_layout
from rewrites.shapes import flatten_shape_tensors

DEFAULT: list[Rewrite] = [
    reshapes.recognise_block_moves,
    reshapes.merge_transposes,
    choose_layout,
    reshapes.merge_transposes,
    reshapes.reshape_instead_of_transpose,
    reshapes.merge_reshapes,
    flatten_shape_tensors,
]
