"""SAME padding that is computed from the input's size, as PyTorch exports it at opset 11."""

from __future__ import annotations

from pathlib import Path

import onnx

import migrate
from legacy_uff_samples.common import main, weights

# torch.nn.functional.pad takes (left, right, top, bottom). The exporter turns that into ONNX's order through a [4, 2]
# table, which is a shape tensor of two dimensions.
GRAPH = """
<ir_version: 6, opset_import: ["" : 11]>
same_padding (float[1, 3, height, width] image) => (float[1, 8, ?, ?] features)
<int64[2] last_two = {3, 2}, int64 one = {1}, int64 stride = {2}, int64 kernel = {5}, int64 two = {2},
 int64[4] zeros = {0, 0, 0, 0}, int64[2] pairs = {-1, 2}, int64[1] flat = {-1}, int64[1] far = {-9},
 int64[1] rows = {0}, int64[4] interleaved = {0, 2, 1, 3}>
{
    shape = Shape(image)
    sizes = Gather(shape, last_two)
    last = Sub(sizes, one)
    steps = Div(last, stride)
    start = Mul(steps, stride)
    reach = Add(start, kernel)
    total = Sub(reach, sizes)
    before = Div(total, two)
    after = Sub(total, before)
    both = Concat<axis = 0>(before, after)
    sides = Gather(both, interleaved)
    all_axes = Concat<axis = 0>(sides, zeros)
    table = Reshape(all_axes, pairs)
    flipped = Slice(table, flat, far, rows, flat)
    columns = Transpose<perm = [1, 0]>(flipped)
    pads = Reshape(columns, flat)
    padded = Pad(image, pads)
    features = Conv<strides = [2, 2]>(padded, filters)
}
"""


def model() -> onnx.ModelProto:
    parsed = onnx.parser.parse_model(GRAPH)
    parsed.graph.initializer.append(onnx.numpy_helper.from_array(weights(5, 5, 3, 8, seed=0).T, "filters"))
    return parsed


def run(folder: Path) -> migrate.Result:
    """Write FOLDER/model.onnx, and convert it to FOLDER/bundle with height and width open."""
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model(), folder / "model.onnx")
    return migrate.convert(folder / "model.onnx", folder / "bundle", inputs={"image": "1x3x15x16..1x3x64x63"})


if __name__ == "__main__":
    main(run, "computed_padding")
