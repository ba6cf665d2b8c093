"""SSD-MobileNet v1 at 300x300 as a .uff file with NVIDIA's plugins, for TensorRT 8's UFF parser and for `convert`.

The graph is the text dump of a real file, which lacks the weights. They are seeded, and repeat one block of numbers so
that a bundle packs small. The backbone's weights are the same for any number of classes.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.cases import Case
from migrate.frontends.uff.file import read_message
from migrate.runtime.backends.uff import with_plugin_defaults

DUMP = "ssd_mobilenet_v1_egohands.uff.pbtxt"
IMAGES = Case("ssd", (1, 300, 300, 3), (-1, 1))
BLOCK = np.random.default_rng(7).standard_normal(4099).astype(np.float32)
CANDIDATES = 60
"""How many scores of an image lie above the threshold, on average."""
SHIFT = 1.5
"""Each batch norm's beta. A deep random net that is cut off at its mean amplifies every rounding error."""


@dataclass(frozen=True)
class Detector:
    path: Path
    options: dict[str, Any]
    """For `migrate.convert(path, bundle, **options)`."""
    inputs: dict[str, tuple[int, ...]]
    """For the UFF parser: channels first, without the batch."""
    outputs: tuple[str, ...] = ("NMS",)
    """For the UFF parser, which adds NMS_1."""


def ssd(classes: int, folder: Path, models: Path) -> Detector:
    """Write FOLDER/model.uff and its samples. `classes` counts the background. The dump is anywhere under `models`."""
    dump = next(models.rglob(DUMP), None)
    if dump is None:
        raise SystemExit(f"the SSDs are made from {DUMP}, which is not under {models}")
    samples, meta = IMAGES.samples(), read_message(dump, text=True)
    _Seeder(meta, np.concatenate(samples)).fill(classes)
    (folder / "data").mkdir(parents=True, exist_ok=True)
    (folder / "model.uff").write_bytes(with_plugin_defaults(meta.SerializeToString(deterministic=True)))
    for index, sample in enumerate(samples):
        np.save(folder / "data" / f"{index}.npy", sample.transpose(0, 3, 1, 2))
    return Detector(folder / "model.uff", {"io_layout": "uff", "data": folder / "data"}, {"Input": (3, 300, 300)})


class _Seeder:
    """Runs the images through the layers as it fills them, so that the signal neither fades nor grows."""

    def __init__(self, meta: Any, images: np.ndarray) -> None:
        self.meta, self.nodes = meta, {node.id: node for node in meta.graphs[0].nodes}
        self.rng, self.features = np.random.default_rng(5), {"Input": images}

    def fill(self, classes: int) -> None:
        nms, levels = self.nodes["NMS"].fields, [f"BoxPredictor_{level}" for level in range(6)]
        for level in levels:
            self.head(f"{level}/BoxEncodingPredictor", 4, 1.0)
        heads = {f"{level}/ClassPredictor": self.head(f"{level}/ClassPredictor", classes, 1.5) for level in levels}
        logits = np.concatenate([found[..., 1:].ravel() for found, _ in heads.values()])
        threshold = nms["confidenceThreshold_u_float"].d
        lowest = np.sort(logits)[-CANDIDATES * len(self.features["Input"]) :][:2].mean()
        for name, (_, bias) in heads.items():
            self.store(f"{name}/biases", (bias - lowest + np.log(threshold / (1 - threshold))).astype(np.float32))
        for level in levels:
            self.store(f"{level}/stack_1/2", np.array(classes, np.int32))
        nms["numClasses_u_int"].i = classes

    def head(self, name: str, width: int, spread: float) -> tuple[np.ndarray, np.ndarray]:
        """Give each anchor `width` centred results. Return them as [images, anchors, width], and the bias."""
        conv = self.nodes[f"{name}/Conv2D"]
        x, anchors = self.feature(conv.inputs[0]), 3 if "_0/" in name else 6
        weights = np.resize(self.rng.permutation(BLOCK), (1, 1, x.shape[-1], anchors * width))
        weights *= np.float32(spread / np.sqrt(x.shape[-1]))
        y = x @ weights[0, 0]
        self.store(conv.inputs[1], weights)
        self.store(f"{name}/biases", bias := -y.mean((0, 1, 2)))
        return (y + bias).reshape(len(y), -1, width), bias

    def feature(self, name: str) -> np.ndarray:
        """Return the result of a Conv -> BatchNorm -> Relu6."""
        if name not in self.features:
            norm = self.nodes[self.nodes[name].inputs[0]]
            y = self.convolved(self.nodes[norm.inputs[0]])
            mean = y.mean((0, 1, 2))
            variance = np.mean((y - mean) ** 2)
            for constant, value in zip(norm.inputs[1:], (1, SHIFT, mean, variance), strict=True):
                self.store(constant, np.full(len(mean), value, np.float32))
            self.features[name] = ((y - mean) / np.sqrt(variance + 1e-3) + SHIFT).clip(0, 6)
        return self.features[name]

    def convolved(self, conv: Any) -> np.ndarray:
        x, shape = self.feature(conv.inputs[0]), tuple(self.nodes[conv.inputs[1]].fields["shape"].i_list.val)
        weights, size, stride = (
            np.resize(self.rng.permutation(BLOCK), shape),
            shape[0],
            conv.fields["strides"].i_list.val[0],
        )
        padding = max((x.shape[1] - 1) // stride * stride + size - x.shape[1], 0)
        x = np.pad(x, [(0, 0), *[(padding // 2, padding - padding // 2)] * 2, (0, 0)])
        windows = sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]
        if shape[-1] == 1:  # Without a strong centre, the zeros around a map would outweigh the image.
            weights *= 0.1
            weights[1, 1] = 1
        self.store(conv.inputs[1], weights)
        if shape[-1] == 1:
            return np.einsum("nhwcij,ijc->nhwc", windows, weights[..., 0])
        return np.tensordot(windows, weights, ((4, 5, 3), (0, 1, 2)))

    def store(self, name: str, values: np.ndarray) -> None:
        fields = self.nodes[name].fields
        fields["shape"].i_list.val[:] = values.shape
        self.meta.referenced_data[fields["values"].ref].blob = values.tobytes()
