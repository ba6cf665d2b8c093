"""The lowering of each plugin in the catalogue."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from migrate.frontends.uff.stock import lower_boxes, lower_crops, lower_layers

STOCK: dict[str, Callable[..., Any]] = {
    "_BatchedNMS_TRT": lower_boxes.batched_nms,
    "_CropAndResize": lower_crops.crop_and_resize,
    "_DetectionLayer_TRT": lower_boxes.detections,
    "_GenerateDetection_TRT": lower_boxes.detections,
    "_InstanceNormalization_TRT": lower_layers.normalise_instances,
    "_MultilevelCropAndResize_TRT": lower_crops.multilevel_crops,
    "_MultilevelProposeROI_TRT": lower_boxes.multilevel_proposals,
    "_Normalize_TRT": lower_layers.normalise,
    "_PriorBox_TRT": lower_layers.prior_boxes,
    "_Proposal": lower_boxes.proposal,
    "_ProposalLayer_TRT": lower_boxes.proposal_layer,
    "_PyramidROIAlign_TRT": lower_crops.pyramid_align,
    "_Region_TRT": lower_layers.region,
    "_Reorg_TRT": lower_layers.reorganise,
}
