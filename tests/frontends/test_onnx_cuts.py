"""The cuts that are printed for an ONNX file have been tried."""

import onnx
import pytest

import migrate


def saved(folder, body):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        net (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {{1, 2, 3, 5}}> {{ {body} }}""")
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def test_noise_becomes_an_input(tmp_path):
    path = saved(tmp_path, "mean = MatMul(x, w) noise = RandomNormalLike(mean) z = Add(mean, noise) y = MatMul(z, w)")
    wanted = r"(?s)start after.*--input x=1x2 --input noise=1x2 --output y\n.*stop before.*1 layer.*--output mean\n"
    with pytest.raises(migrate.ConversionError, match=wanted):
        migrate.convert(path, tmp_path / "out", build=False)


def test_a_draw_at_the_end_is_left_out(tmp_path):
    path = saved(tmp_path, "scores = MatMul(x, w) chance = Sigmoid(scores) y = Bernoulli(chance)")
    assert migrate.inspect(path).command.endswith("--input x=1x2 --output chance")


def test_a_dropout_converts_only_if_it_keeps_everything(tmp_path):
    def dropout(kept):
        mask = f"kept = Constant <value_float = {kept}> () u = RandomUniformLike(x) s = Add(kept, u) mask = Floor(s)"
        return saved(tmp_path, f"{mask} z = Mul(x, mask) y = MatMul(z, w)")

    assert migrate.inspect(dropout(1.0)).problem is None
    assert "random numbers cannot be proven" in migrate.inspect(dropout(0.5)).problem
