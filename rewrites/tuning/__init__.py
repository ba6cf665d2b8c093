"""Equivalents of some layers, for which TensorRT can have faster kernels. docs/performance.md has the figures.

They run after the precision is settled, because the best rewrite depends on it.
"""

from __future__ import annotations

from rewrites.driver import Rewrite
from rewrites.layout import choose_layout
from rewrites.simplify import reshapes
from rewrites.tuning import choices, layers, recurrent, runs, stacks, statistics, tensorrt8

_MERGE = [reshapes.merge_transposes, reshapes.merge_reshapes, reshapes.merge_transposes]
_TIDY = [
    reshapes.merge_transposes,
    choose_layout,
    layers.activate_before_transposing,
    reshapes.merge_transposes,
    reshapes.reshape_instead_of_transpose,
    reshapes.merge_reshapes,
]
TUNING: list[Rewrite] = [
    recurrent.drop_nan_marks,
    stacks.run_layers_together,
    choices.convolve_into_subpixels,
    choices.convolve_in_blocks,
    choices.multiply_instead_of_convolving,
    *_TIDY,
    # These are fast only as they are written, so no layout is chosen after them.
    runs.convolve_runs_in_blocks,
    choices.convolve_rows_apart,
    choices.widen_window,
    statistics.normalise_in_strips,
    statistics.pool_before_mean,
    statistics.sum_small_products,
    *_MERGE,
]
CHANNELS_FIRST: list[Rewrite] = [
    recurrent.drop_nan_marks,
    stacks.run_layers_together,
    choices.convolve_into_subpixels,
    choices.widen_window,
    statistics.pool_before_mean,
]
"""The part that adds no transpose."""
RTX_ONLY = (
    choices.multiply_instead_of_convolving,
    choices.convolve_rows_apart,
    choices.widen_window,
    statistics.pool_before_mean,
    statistics.sum_small_products,
)
"""These avoid kernels that only TensorRT-RTX is known to choose. TensorRT 10 finds its own by timing."""
TENSORRT_8: list[Rewrite] = [
    recurrent.drop_nan_marks,
    stacks.run_layers_in_one_loop,
    tensorrt8.gather_window_rows,
    tensorrt8.multiply_few_pixels,
    tensorrt8.add_window_rows,
    tensorrt8.add_bias_before_cast,
    *_MERGE,
]
"""In the place of TUNING. Those of its other steps that were timed on 8.5 gained next to nothing, or lost."""
AS_PRODUCTS: list[Rewrite] = [choices.multiply_pixels, *_TIDY]
"""For a TensorRT whose matrix products can do what its convolutions cannot."""
TIDYING = frozenset(step.name for step in _TIDY)


def steps_for(is_rtx: bool, is_tensorrt_8: bool, may_transpose: bool) -> list[Rewrite]:
    if is_tensorrt_8:
        return [step for step in TENSORRT_8 if may_transpose or step is not tensorrt8.gather_window_rows]
    return [step for step in (TUNING if may_transpose else CHANNELS_FIRST) if is_rtx or step not in RTX_ONLY]
