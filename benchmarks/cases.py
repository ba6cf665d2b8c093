"""The fixed list of models that engine latency is measured on, with their sizes and inputs."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    span: tuple[float, float]
    input: str = "x:0"
    outputs: tuple[str, ...] = ()
    """Given for a trained graph, which is read from NAME/model.pb in the folder of real models."""
    dtype: str = "float32"
    pins: dict[str, bool] = field(default_factory=dict)

    def samples(self) -> list[np.ndarray]:
        """Three seeded inputs. Images are coarse patches under a fine texture."""
        rng, (low, high) = np.random.default_rng(1), self.span
        drawn = []
        for _ in range(3):
            unit = np.resize(rng.random(10_007), self.shape)
            if len(self.shape) == 4:
                n, height, width, channels = self.shape
                coarse = rng.integers(0, 4, (n, height // 32 + 1, width // 32 + 1, channels)) / 3
                texture = np.resize(rng.random(32 * channels), (32, channels))
                fine = texture[np.add.outer(5 * np.arange(height), np.arange(width)) % 32]
                unit = 0.75 * coarse.repeat(32, 1).repeat(32, 2)[:, :height, :width] + 0.25 * fine
            drawn.append((low + unit * (high - low)).astype(self.dtype))
        return drawn

    def graph(self, folder: Path, real_models: Path | None) -> tuple[Path, list[str]]:
        """The frozen graph, which is written to `folder` once, and its outputs."""
        path, named = folder / "model.pb", folder / "outputs.txt"
        if not named.exists():
            if self.outputs:
                data, outputs = self._trained(real_models), " ".join(self.outputs)
            else:
                from benchmarks import networks

                data, outputs = networks.frozen(networks.BUILDERS[self.name](self.shape), self.samples()[0])
            folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
            named.write_text(outputs)
        return path, named.read_text().split()

    def _trained(self, real_models: Path | None) -> bytes:
        """With its input declared at the benchmark's size, since tf2onnx cannot change a fixed one."""
        import tensorflow as tf

        path = real_models and next(real_models.rglob(f"{self.name}/model.pb"), None)
        if path is None:
            raise SystemExit(f"{self.name} is a trained graph: name a folder that holds {self.name}/model.pb")
        graph = tf.compat.v1.GraphDef.FromString(path.read_bytes())
        for node in graph.node:
            if f"{node.name}:0" == self.input and node.op == "Placeholder":
                node.attr["shape"].shape.CopyFrom(tf.TensorShape(self.shape).as_proto())
        return bytes(graph.SerializeToString())


IMAGES = (8, 224, 224, 3)
CASES = {
    case.name: case
    for case in (
        Case("resnet50", IMAGES, (-120, 130)),
        Case("mobilenet_v2", IMAGES, (-1, 1)),
        Case("mobilenet_v3", IMAGES, (0, 255)),
        Case("efficientnet_b0", IMAGES, (0, 255)),
        Case("transformer", (8, 256, 512), (-1, 1)),
        Case("lstm", (32, 64, 256), (-1, 1)),
        Case("style_net", (1, 512, 512, 3), (0, 1)),
        Case("deeplab_dm05", (1, 513, 513, 3), (0, 255), "ImageTensor:0", ("SemanticProbabilities:0",), "uint8"),
        Case("derain_rescan", (1, 480, 640, 3), (0, 1), "x:0", ("y:0",)),
        Case("espcn_x2", (1, 540, 960, 1), (0, 1), "IteratorGetNext:0", ("NHWC_output:0",)),
        Case("openpose_v2_small", (4, 368, 432, 3), (0, 255), "image:0", ("Openpose/concat_stage7:0",)),
        Case(
            "hed_is_training",
            (1, 256, 256, 3),  # Its transposed convolutions fix the batch.
            (0, 1),
            "hed_input:0",
            ("hed/dsn_fuse/conv2d/BiasAdd:0",),
            pins={"is_training:0": False},
        ),
    )
}
DETECTORS = {"ssd_2": 2, "ssd_91": 91}
"""The classes of each SSD in detectors.py."""
CLASSIC = "resnet50 mobilenet_v2 efficientnet_b0 lstm style_net derain_rescan espcn_x2 hed_is_training".split()
CLASSIC += DETECTORS
"""The list for classic TensorRT, whose builds are slow."""
