"""The rewrites that run by default, in order."""

from __future__ import annotations

from rewrites.driver import Rewrite
from rewrites.fuse import activations, affine, convolutions, dilation, heads, norms, padding, products, recurrent
from rewrites.layout import choose_layout
from rewrites.simplify import reshapes
from rewrites.simplify.pieces import join_pieces
from rewrites.simplify.shapes import flatten_shape_tensors

DEFAULT: list[Rewrite] = [
    dilation.dilate_convolutions,
    reshapes.recognise_block_moves,
    affine.spell_out_batch_norm,
    convolutions.spell_out_channel_scale,
    products.drop_flattening,
    norms.fuse_norm,
    activations.fuse_clip,
    activations.drop_idle_relu,
    activations.fuse_leaky_relu,
    activations.fuse_gates,
    recurrent.fuse_lstm,
    join_pieces,
    reshapes.merge_transposes,
    affine.fold_into_producer,
    choose_layout,
    products.straighten_attention,
    reshapes.merge_transposes,
    padding.fold_pad,
    padding.fold_crop,
    affine.fold_into_producer,
    affine.fold_into_consumer,
    convolutions.merge_chained,
    heads.merge_heads,
    products.fold_flatten_order,
    products.hoist_input_projection,
    reshapes.reshape_instead_of_transpose,
    reshapes.merge_reshapes,
    flatten_shape_tensors,
]
FOLDING: list[Rewrite] = [affine.spell_out_batch_norm, reshapes.merge_transposes, affine.fold_into_producer]
"""The part that puts scales and biases into the weights, after which these are mostly those of the finished graph."""
