"""What each plugin takes and gives."""

from __future__ import annotations

from typing import NamedTuple

from migrate.frontends.uff.graph import UffNode


class Plugin(NamedTuple):
    inputs: int
    images: range = range(0)
    """The inputs that the plugin reads as NCHW."""
    gives: str = "boxes"
    """An "image", the "crops" of an image, "priors", or the "boxes" that a suppression has left."""
    outputs: int = 1
    built_in: str = ""
    """Numbers that were compiled into the plugin, and that a file therefore lacks."""


CATALOGUE = {
    "_BatchedNMS_TRT": Plugin(2, outputs=4),
    "_CropAndResize": Plugin(2, range(1), "crops"),
    "_DetectionLayer_TRT": Plugin(3),
    "_GenerateDetection_TRT": Plugin(3, built_in="the box weights 10, 10, 5, 5"),
    "_InstanceNormalization_TRT": Plugin(1, range(1), "image"),
    "_MultilevelCropAndResize_TRT": Plugin(6, range(1, 6), "crops"),
    "_MultilevelProposeROI_TRT": Plugin(10, built_in="anchors of 8 strides, in the shapes 1x1, 1.4x0.7 and 0.7x1.4"),
    "_Normalize_TRT": Plugin(1, range(1), "image"),
    "_PriorBox_TRT": Plugin(2, range(2), "priors"),
    "_Proposal": Plugin(2, range(2)),
    "_ProposalLayer_TRT": Plugin(2, built_in="anchors of 32 to 512 pixels, with the ratios 0.5, 1 and 2"),
    "_PyramidROIAlign_TRT": Plugin(5, range(1, 5), "crops"),
    "_Region_TRT": Plugin(1, range(1), "image"),
    "_Reorg_TRT": Plugin(1, range(1), "image"),
}


def is_listed(node: UffNode) -> bool:
    """TensorFlow has a CropAndResize too, which takes the size of the crops as an input."""
    return node.op in CATALOGUE and (node.op != "_CropAndResize" or "crop_height" in node.fields)
