"""Draw the stock plugins with random fields and inputs, alone and wired as in NVIDIA's two-stage detectors.

`drawn.py` records them with its own graphs. They keep to what the real plugins define: topK is at least keepTopK, no
crop ends on the edge of its image, and MultilevelCropAndResize_TRT gets no empty box.
"""

import numpy as np

from tests.frontends.uff.files import Uff

GRAPHS = {}


class Drawing(Uff):
    def __init__(self, rng, images=2):
        super().__init__()
        self.meta.descriptors.add(id="custom", version=1)
        self.rng, self.images, self.fed = rng, images, {}

    def feed(self, array):
        name = f"x{len(self.fed)}"
        self.fed[name] = array.astype(np.float32)
        return self.input([-1, *array.shape[1:]], name)

    def uniform(self, *shape, low=-1.0, high=1.0):
        return self.feed(self.rng.uniform(low, high, (self.images, *shape)))

    def scores(self, *shape, power=1):
        """No two are nearly equal, since the order of such is left to rounding."""
        size = int(np.prod(shape))
        rows = [(self.rng.permutation(size) + 0.5) / size for _ in range(self.images)]
        return self.feed(np.reshape(rows, (self.images, *shape)) ** power)

    def boxes(self, *shape, scale=1.0, spill=0.0):
        """Return corners of boxes of very different sizes, which leave the image by `spill` at most."""
        sizes = 0.95 * np.exp(-3 * self.rng.random((self.images, *shape, 1)) ** 2)
        sizes = sizes * self.rng.uniform(0.6, 1, (self.images, *shape, 2))
        low = self.rng.uniform(-spill, 1 + spill - sizes)
        return np.concatenate([low * scale, (low + sizes) * scale], -1)

    def number(self, low, high):
        return float(np.float32(self.rng.uniform(low, high)))

    def numbers(self, count, low, high):
        return [self.number(low, high) for _ in range(count)]

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def weights(self, *shape):
        return np.float32(self.rng.normal(0, np.sqrt(2 / np.prod(shape[:-1])), shape))

    def conv(self, x, channels, filters, kernel=1, stride=1, order="NC+"):
        fields = {"strides": [stride] * 2, "implicit_padding": "same", "orders": f"{order} +CK"}
        x = self.node("Conv", x, self.weights(kernel, kernel, channels, filters), **fields)
        return self.node(
            "Binary", x, self.weights(filters).reshape((-1, 1, 1) if order == "NC+" else -1) / 9, func="add"
        )

    def dense(self, x, size, units, name=None):
        x = self.node("FullyConnected", x, self.weights(size, units), orders="NC CK")
        return self.node("Binary", x, self.weights(units) / 9, func="add", name=name)

    def activation(self, x, func="tanh", name=None):
        return self.node("Activation", x, func=func, name=name)

    def rows(self, x, width):
        return self.node("Reshape", self.node("Transpose", x, permutation=[0, 2, 3, 1]), [0, -1, width])


def add(name, function, **options):
    GRAPHS[f"plugin_{name}"] = lambda d: function(d, **options)


def normalise(d, across, shared):
    weights = d.numbers(1 if shared else 5, 0.5, 20)
    fields = {"acrossSpatial": across, "channelShared": shared, "nbWeights": 1, "eps": d.number(1e-3, 0.5)}
    return d.plugin("Normalize_TRT", d.uniform(5, 6, 7), weights=weights, **fields)


def instance_norm(d, relu):
    fields = {"scales": d.numbers(5, -2, 2), "bias": d.numbers(5, -1, 1), "epsilon": d.number(1e-4, 0.1)}
    return d.plugin("InstanceNormalization_TRT", d.uniform(5, 6, 7, low=0), relu=relu, alpha=d.number(0, 0.3), **fields)


def reorg(d, stride):
    return d.plugin("Reorg_TRT", d.uniform(2 * stride**2, 2 * stride, 3 * stride), stride=stride)


def region(d):
    boxes, classes = d.integer(2, 4), d.integer(2, 5)
    x = d.uniform(boxes * (5 + classes), 3, 4, low=-4, high=4)
    return d.plugin("Region_TRT", x, num=boxes, coords=4, classes=classes)


def prior_box(d, flip, clip, stated):
    d.images = 1  # The plugin writes one image's priors.
    fields = {"minSize": d.numbers(2, 4, 9), "maxSize": d.numbers(2, 10, 20), "variance": d.numbers(4, 0.1, 0.3)}
    fields |= {"aspectRatios": [2.0, 1.0, 0.5, d.number(2.5, 4)], "offset": d.number(0.2, 0.6)}
    sizes = {"imgH": d.integer(20, 40), "imgW": d.integer(41, 50), "stepH": d.number(5, 9), "stepW": d.number(5, 9)}
    fields |= {key: value * stated for key, value in sizes.items()}
    return d.plugin("PriorBox_TRT", d.uniform(2, 3, 4), d.uniform(3, 24, 30), flip=flip, clip=clip, **fields)


def flatten_concat(d, axis):
    parts = (d.uniform(*[1, 1, 3][: axis - 1], n, *[3, 2][axis - 1 :]) for n in (2, 4))
    return d.plugin("FlattenConcat_TRT", *parts, axis=axis, ignoreBatch=0)


def _selection(d, shared, background):
    fields = {"numClasses": 4, "shareLocation": shared, "backgroundLabelId": background}
    return fields | {"topK": d.integer(24, 36), "keepTopK": d.integer(16, 24)}


def batched_nms(d, shared=1, background=-1, scale=1.0, least=0.4, **more):
    boxes = d.boxes(40, 1 if shared else 4, scale=scale, spill=0.1)
    boxes[:, ::3] = boxes[:, ::3, :, [2, 1, 0, 3]]
    fields = {"scoreThreshold": least, "iouThreshold": d.number(0.3, 0.5), "isNormalized": 1, **more}
    inputs = d.feed(boxes), d.scores(40, 4, 1)
    return d.plugin("BatchedNMS_TRT", *inputs, name="NMS", **_selection(d, shared, background), **fields)


def nms(d, code, shared=1, background=0, spread=1.0, **more):
    priors = np.stack([d.boxes(40), d.rng.uniform(0.1, 0.3, (d.images, 40, 4))], 1).reshape(-1, 2, 160, 1)
    offsets = d.uniform(160 if shared else 640, 1, 1, low=-spread, high=spread)
    fields = {"confidenceThreshold": 0.4, "nmsThreshold": d.number(0.3, 0.5), "inputOrder": [0, 1, 2], "codeType": code}
    fields |= {"confSigmoid": 0, "isNormalized": 1, "varianceEncodedInTarget": 0, "isBatchAgnostic": 0, **more}
    inputs = offsets, d.scores(160, 1, 1), d.feed(priors)
    return d.plugin("NMS_TRT", *inputs, name="NMS", **_selection(d, shared, background), **fields)


def _rpn(d, height, width, **changes):
    fields = {"input_height": height, "input_width": width, "rpn_stride": 8, "roi_min_size": 1.0}
    fields |= {"anchor_sizes": d.numbers(2, 10, 30), "anchor_ratios": [1.0, *d.numbers(2, 0.4, 2.5)]}
    fields |= {"nms_iou_threshold": d.number(0.4, 0.7), "pre_nms_top_n": d.integer(80, 120), "post_nms_top_n": 12}
    return fields | changes


def proposal(d, **changes):
    return d.plugin(
        "Proposal", d.scores(6, 4, 5), d.uniform(24, 4, 5, low=-0.6, high=0.6), **_rpn(d, 32, 40, **changes)
    )


def crop_and_resize(d, height):
    inputs = d.uniform(3, 6, 7), d.feed(d.boxes(9, spill=0.2)[..., None])
    return d.plugin("CropAndResize", *inputs, crop_height=height, crop_width=d.integer(2, 5))


def _stage(d, image, rows, **more):
    return {"keep_topk": rows, "iou_threshold": d.number(0.3, 0.7), "image_size": [3, *image], **more}


def proposal_layer(d, rows, power=1):
    number = 3 * (16 * 32 + 8 * 16 + 4 * 8 + 2 * 4 + 2)
    inputs = d.scores(number, 2, 1, power=power), d.uniform(number, 4, 1, low=-3, high=3)
    return d.plugin("ProposalLayer_TRT", *inputs, **_stage(d, (64, 128), rows, prenms_topk=d.integer(100, 200)))


def multilevel_proposals(d, rows, least):
    inputs, scores = [], np.stack([(d.rng.permutation(2046) + 0.5) / 2046 for _ in range(d.images)])
    for part in np.split(scores, [1536, 1920, 2016, 2040], 1):
        deltas = d.rng.normal(0, 0.4, (*part.shape, 4, 1))
        deltas[:, ::7, 2:] *= 12  # Some grow past the limit, and some shrink to less than a pixel.
        inputs += [d.feed(deltas), d.feed(part[..., None, None])]
    fields = _stage(d, (64, 128), rows, prenms_topk=d.integer(100, 200), fg_threshold=least)
    return d.plugin("MultilevelProposeROI_TRT", *inputs, **fields)


def detections(d, op, rows, least, power=1):
    classes, image = d.integer(3, 6), (64, 96)
    fields = _stage(d, image, rows, num_classes=classes, score_threshold=least)
    rois = d.boxes(48, scale=np.array(image) if op == "GenerateDetection_TRT" else 1.0)
    if op == "DetectionLayer_TRT":
        del fields["image_size"]
    inputs = d.uniform(48, 4 * classes, 1, 1, low=-2, high=2), d.scores(48, classes, 1, 1, power=power), d.feed(rois)
    return d.plugin(op, *inputs, **fields)


def pyramid_align(d, **fields):
    image = np.array(fields.get("image_size", [1, 1])) if fields.get("roi_coords_absolute", 1) else np.ones(2)
    boxes = d.boxes(24, scale=image if fields.get("roi_coords_swap") else image[::-1], spill=0.1)
    boxes[:, ::5] = boxes[:, ::5, [0, 3, 2, 1]]
    inputs = d.feed(boxes), *(d.uniform(3, 16 >> level, 24 >> level) for level in range(4))
    return d.plugin("PyramidROIAlign_TRT", *inputs, pooled_size=d.integer(2, 3) * 2 - 1, **fields)


def multilevel_crops(d):
    inputs = d.feed(d.boxes(24, scale=np.array([1088, 1152]))), *(d.uniform(1, 272 >> n, 288 >> n) for n in range(5))
    return d.plugin("MultilevelCropAndResize_TRT", *inputs, pooled_size=d.integer(2, 7), image_size=[3, 1088, 1152])


def faster_rcnn(d, order="NC+"):
    """As sampleUffFasterRCNN: the layers of the box head take [boxes, C, H, W], with no reshape around them."""
    image = d.uniform(*((3, 32, 40) if order == "NC+" else (32, 40, 3)))
    features = d.activation(d.conv(image, 3, 5, 8, 8, order), name="features")
    scores, deltas = d.activation(d.conv(features, 5, 6, order=order), "sigmoid"), d.conv(features, 5, 24, order=order)
    deltas = d.node("Binary", deltas, np.float32([0.3]), func="mul")
    rois = d.plugin("Proposal", scores, deltas, name="proposal", **_rpn(d, 128, 128))
    x = d.plugin("CropAndResize", features, rois, name="crops", crop_height=4, crop_width=6)
    x = d.activation(d.conv(x, 5, 7, 3, order=order))
    x = d.node("Flatten", d.node("Pool", x, orders=order, func="avg", kernel=[2, 2], strides=[2, 2]))
    classes = d.node("Softmax", d.dense(x, 42, 3), name="classes", orders="NC+", axis=0)
    return [classes, d.dense(x, 42, 8, "deltas"), rois]


def mask_rcnn(d, tao=False, size=64, channels=5, classes=4, proposals=24, rows=6, pooled=3, **align):
    """As sampleUffMaskRCNN, or as TAO's exporter wrote it."""
    maps, image = [d.activation(d.conv(d.uniform(3, size, size), 3, channels, 4, 4))], (size, size)
    for _ in range(4):
        maps.append(d.activation(d.conv(maps[-1], channels, channels, 2, 2)))
    deltas = [d.rows(d.node("Binary", d.conv(x, channels, 12), np.float32([0.2]), func="mul"), 4) for x in maps]
    scores = [d.activation(d.rows(d.conv(x, channels, 3 if tao else 6), 1 if tao else 2), "sigmoid") for x in maps]
    fields = _stage(d, image, proposals, prenms_topk=max(128, proposals), iou_threshold=0.7)
    if tao:
        inputs = [x for pair in zip(deltas, scores, strict=True) for x in pair]
        rois = d.plugin("MultilevelProposeROI_TRT", *inputs, fg_threshold=0.0, **fields)
    else:
        rois = d.plugin("ProposalLayer_TRT", *(d.node("Concat", *x, axis=1) for x in (scores, deltas)), **fields)

    def crops(boxes):
        if tao:
            return d.plugin("MultilevelCropAndResize_TRT", boxes, *maps, pooled_size=pooled, image_size=[3, *image])
        return d.plugin("PyramidROIAlign_TRT", boxes, *maps[:4], pooled_size=pooled, **align)

    x = d.activation(d.dense(crops(rois), channels * pooled**2, 16))
    inputs = d.dense(x, 16, 4 * classes), d.node("Softmax", d.dense(x, 16, classes), orders="NC+", axis=0), rois
    fields = {"num_classes": classes, "keep_topk": rows, "score_threshold": 0.0, "iou_threshold": 0.6}
    fields |= {"image_size": [3, *image]} if tao else {}
    found = d.plugin("GenerateDetection_TRT" if tao else "DetectionLayer_TRT", *inputs, name="detections", **fields)
    x, shape = crops(d.plugin("SpecialSlice_TRT", found)), [1, 5, 2 * pooled, 2 * pooled]
    x = d.node("ConvTranspose", x, d.weights(2, 2, 5, channels), shape, orders="NC+ +KC", strides=[2, 2])
    return [found, d.activation(d.conv(d.activation(x), 5, classes), "sigmoid", "masks")]


for across, shared in np.ndindex(2, 2):
    add(f"normalize_{across}_{shared}", normalise, across=across, shared=shared)
for flag in (0, 1):
    add(f"instance_norm_{flag}", instance_norm, relu=flag)
    add(f"reorg_{flag + 2}", reorg, stride=flag + 2)
    add(f"prior_box_{flag}", prior_box, flip=flag, clip=flag, stated=1 - flag)
    add(f"flatten_concat_{flag + 2}", flatten_concat, axis=flag + 2)
    pixels = {"scale": 12.0, "isNormalized": 0, "clipBoxes": 0, "caffeSemantics": flag}
    add(f"batched_nms_pixels_{flag}", batched_nms, **pixels)
add("region", region)
add("batched_nms", batched_nms)
add("batched_nms_few", batched_nms, background=0, least=0.92, clipBoxes=0)
add("batched_nms_own_boxes", batched_nms, shared=0, background=2)
add("nms_inverted", nms, code=0, spread=3.0)
add("nms_first_priors", nms, code=3, isBatchAgnostic=1)
add("nms_not_normalised", nms, code=2, isNormalized=0)
add("nms_second_stage", nms, code=1, shared=0, background=3, varianceEncodedInTarget=1, spread=0.2)
add("proposal", proposal)
add("proposal_few", proposal, pre_nms_top_n=20, post_nms_top_n=30)
add("proposal_small_boxes", proposal, roi_min_size=16.0, pre_nms_top_n=120, post_nms_top_n=100)
add("crop_and_resize", crop_and_resize, height=4)
add("crop_and_resize_one_row", crop_and_resize, height=1)
add("proposal_layer", proposal_layer, rows=20)
add("proposal_layer_few", proposal_layer, rows=220, power=150)
add("multilevel_proposals", multilevel_proposals, rows=40, least=0.0)
add("multilevel_proposals_few", multilevel_proposals, rows=120, least=0.96)
for name, op in (("detection_layer", "DetectionLayer_TRT"), ("generate_detection", "GenerateDetection_TRT")):
    add(name, detections, op=op, rows=12, least=0.5)
    add(f"{name}_few", detections, op=op, rows=60, least=0.8)
    add(f"{name}_faint", detections, op=op, rows=40, least=0.0, power=20)
add("pyramid_align_legacy", pyramid_align, legacy=1)
add("pyramid_align_defaults", pyramid_align, image_size=[640, 960])
for transform in range(-1, 3):
    fields = {"roi_coords_transform": transform, "sampling_ratio": (0, 1, 2, 3)[transform + 1], "fpn_scale": 100}
    fields |= {"roi_coords_absolute": transform % 2, "roi_coords_swap": int(transform > 0)}
    add(f"pyramid_align_{transform}", pyramid_align, image_size=[256, 384], roi_coords_plusone=transform % 2, **fields)
add("multilevel_crops", multilevel_crops)
add("faster_rcnn", faster_rcnn)
add("mask_rcnn", mask_rcnn, legacy=1)
add("mask_rcnn_tao", mask_rcnn, tao=True)


def drawn(function, rng):
    """Return a graph's bytes, its inputs, and the order to register them in."""
    drawing = Drawing(rng)
    outputs = function(drawing)
    return bytes(drawing.finish(*outputs if isinstance(outputs, list) else [outputs])), drawing.fed, "NCHW"
