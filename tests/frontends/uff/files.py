"""Write UFF files the way NVIDIA's converter did, and give text dumps weights."""

import re

import numpy as np
from google.protobuf import text_format

from migrate.frontends.uff.schema import TYPE_CODES, MetaGraph

RISING = 2**31 - 1
ORDERS = {
    "N+C": [0, 2, RISING, 1],
    "NC+": [0, 1, 2, RISING],
    "+CK": [2, RISING, 1, 0],
    "+KC": [2, RISING, 0, 1],
    "NC": [0, 1],
    "CN": [1, 0],
    "CK": [1, 0],
    "KC": [0, 1],
}


class Uff:
    def __init__(self):
        self.meta = MetaGraph(version=1, descriptor_core_version=1)
        self.meta.descriptors.add(id="tensorflow_extension", version=1)
        self.nodes = self.meta.graphs.add(id="main").nodes

    def node(self, op, *inputs, name=None, orders=None, **fields):
        """An array among the inputs becomes a Const."""
        sources = [source if isinstance(source, str) else self.const(source) for source in inputs]
        node = self.nodes.add(id=name or f"{op.strip('_')}{len(self.nodes)}", operation=op, inputs=sources)
        if orders:
            node.fields["inputs_orders"].ref = key = "orders_" + "_".join(orders.split())
            listed = self.meta.referenced_data[key].dim_orders_list.val
            for order in () if listed else orders.split():
                listed.add().orders[-1].val.extend(ORDERS[order])
        for key, value in fields.items():
            data = node.fields[key]
            if isinstance(value, np.dtype):
                data.dtype = TYPE_CODES.get(value.name, 7)
            elif isinstance(value, list):
                listed = data.d_list if any(isinstance(item, float) for item in value) else data.i_list
                listed.SetInParent()
                listed.val.extend(value)
            else:
                setattr(data, {bool: "b", int: "i", float: "d", str: "s"}[type(value)], value)
        return node.id

    def plugin(self, op, *inputs, name=None, **fields):
        def suffix(value):
            if isinstance(value, list):
                return "flist" if any(isinstance(item, float) for item in value) else "ilist"
            return type(value).__name__

        return self.node(f"_{op}", *inputs, name=name, **{f"{k}_u_{suffix(v)}": v for k, v in fields.items()})

    def input(self, shape, name="x", dtype="float32"):
        return self.node("Input", name=name, shape=list(shape), dtype=np.dtype(dtype))

    def const(self, values, name=None):
        array = values if isinstance(values, np.ndarray) else np.asarray(values, np.int32)
        name = self.node("Const", name=name, shape=list(array.shape), dtype=array.dtype)
        self.nodes[-1].fields["values"].ref = f"weights_{name}"
        self.meta.referenced_data[f"weights_{name}"].blob = array.tobytes()
        return name

    def finish(self, *outputs):
        for index, output in enumerate(outputs):
            self.node("MarkOutput", output, name=f"MarkOutput_{index}")
        return self

    def __getitem__(self, name):
        return next(node for node in self.nodes if node.id == name)

    def __bytes__(self):
        return self.meta.SerializeToString(deterministic=True)

    def text(self, skip_weights=True):
        meta = MetaGraph.FromString(bytes(self))
        for data in meta.referenced_data.values():
            if skip_weights and len(data.blob) > 32:
                data.blob = f"(...{len(data.blob)} bytes skipped...)".encode()
        return text_format.MessageToString(meta)


def random(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(0, 0.5, shape).astype(dtype)


def lenet(shape=(-1, 8, 10, 3), dtype=np.float32):
    u = Uff()
    kernel = u.const(random(3, 3, 3, 4, dtype=dtype), "kernel")
    x = u.node("Conv", u.input(shape), kernel, name="conv", orders="N+C +CK", implicit_padding="same")
    x = u.node("Activation", u.node("Binary", x, random(4, dtype=dtype), func="add"), name="features", func="relu")
    x = u.node("Pool", x, orders="N+C", func="max", kernel=[2, 2], strides=[2, 2])
    x = u.node("Reshape", x, [-1, 80])
    x = u.node("FullyConnected", x, random(80, 7, dtype=dtype) / 4, name="logits", orders="NC CK")
    return u.finish(u.node("Softmax", x, name="scores", orders="N+C", axis=0))


def ssd(classes=4, **nms_fields):
    """Two feature maps of a planar 12x12 image, wired to the plugins as NVIDIA's SSD sample has them."""
    u = Uff()
    x, boxes, scores = u.input([1, 3, 12, 12], "Input"), [], []
    for layer, (channels, anchors) in enumerate([(3, 3), (8, 4)]):
        x = u.node("Conv", x, random(3, 3, channels, 8), orders="N+C +CK", strides=[2, 2], implicit_padding="same")
        x = u.node("Activation", x, func="tanh")
        per_prior = 4 if nms_fields.get("shareLocation", 1) else 4 * classes
        for heads, width in ((boxes, per_prior), (scores, classes)):
            heads.append(u.node("Conv", x, random(1, 1, 8, anchors * width, seed=width + layer), orders="N+C +CK"))
    grid = {"aspectRatios": [1.0, 2.0, 0.5], "variance": [0.1, 0.12, 0.2, 0.25], "featureMapShapes": [6, 3]}
    priors = u.node("Concat", u.plugin("GridAnchor_TRT", name="GridAnchor", numLayers=2, **grid), axis=2)
    locations = u.node("Squeeze", u.plugin("FlattenConcat_TRT", *boxes), axes=[2])
    fields = {"numClasses": classes, "confSigmoid": 1, "confidenceThreshold": 0.6, "nmsThreshold": 0.3}
    fields |= {"topK": 12, "keepTopK": 10, "inputOrder": [0, 2, 1], **nms_fields}
    return u.finish(
        u.plugin("NMS_TRT", locations, priors, u.plugin("FlattenConcat_TRT", *scores), name="NMS", **fields)
    )


def with_seeded_weights(dump, seed=0):
    """The bytes of a UFF file from a text dump, with weights that keep the activations in range."""
    meta, rng = text_format.Parse(dump, MetaGraph()), np.random.default_rng(seed)
    for node in (node for node in meta.graphs[0].nodes if node.operation == "Const"):
        data, shape = meta.referenced_data[node.fields["values"].ref], list(node.fields["shape"].i_list.val)
        if b"bytes skipped" in data.blob:
            if len(shape) > 1:
                values = rng.normal(0, np.sqrt(1.5 / np.prod(shape[:2] if shape[-1] == 1 else shape[:-1])), shape)
            elif re.search(r"(gamma|variance|mul(_\d+)?)(/|$)", node.id):
                values = rng.uniform(0.9, 1.1, shape)
            else:
                values = rng.normal(0, 0.05, shape)
            data.blob = values.astype(np.float32).tobytes()
    return meta.SerializeToString()
