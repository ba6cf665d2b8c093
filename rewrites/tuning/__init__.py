"""Other spellings of a convolution, for which TensorRT-RTX has faster kernels. docs/performance.md has the figures.

They run after the precision is settled, because the best spelling depends on it.
"""

from __future__ import annotations

from rewrites import reshapes
from rewrites.driver import Rewrite
from rewrites.layout import choose_layout
from rewrites.tuning import choices

_TIDY = [reshapes.merge_transposes, choose_layout, reshapes.reshape_instead_of_transpose, reshapes.merge_reshapes]
TUNING: list[Rewrite] = [
    choices.convolve_into_subpixels,
    choices.convolve_in_blocks,
    choices.multiply_instead_of_convolving,
    *_TIDY,
]
CHANNELS_FIRST: list[Rewrite] = [choices.convolve_into_subpixels]
"""The part that adds no transpose."""
AS_PRODUCTS: list[Rewrite] = [choices.multiply_pixels, *_TIDY]
"""For a TensorRT whose matrix products can do what its convolutions cannot."""
TIDYING = frozenset(step.name for step in _TIDY)
