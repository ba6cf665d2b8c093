"""From TensorFlow to the gate, on 1,000 handwritten digits that the model has not seen, against scikit-learn."""

import numpy as np
import onnx
import pytest

import migrate
from tests.evaluation.sets import class_folders
from tests.helpers import cli, save


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
def test_fp16_passes_and_a_damaged_model_fails(tmp_path, monkeypatch):
    pytest.importorskip("tensorflow")
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    from sklearn.metrics import top_k_accuracy_score
    from sklearn.neural_network import MLPClassifier

    monkeypatch.chdir(tmp_path)
    pixels, labels = (15 * digits.images).astype("u1"), digits.target
    rows = (pixels.reshape(-1, 64) - 73.0) / 90
    trained = MLPClassifier([48], max_iter=60, learning_rate_init=0.01, random_state=0).fit(rows[1000:], labels[1000:])
    (first, second), biases = (list(map(np.float32, part)) for part in (trained.coefs_, trained.intercepts_))

    def model(tf):
        flat = tf.reshape(tf.placeholder(tf.float32, [None, 8, 8, 1], "image"), [-1, 64])
        tf.nn.softmax(tf.nn.relu(flat @ first + biases[0]) @ second + biases[1], name="scores")

    class_folders(tmp_path / "digits", pixels[:1000], labels[:1000], range(10))
    options = {"data": "digits", "preprocess": "mean=73 std=90", "io_layout": "uff", "build": False}
    bundle = migrate.convert(save(tmp_path, model), "half", precision="fp16", **options)
    found = migrate.evaluate("half", "digits", max_drop=0.5)
    assert (found.passed, found.samples, found.baseline) == (True, 1000, "half/fp32.onnx")
    assert found.metrics["top1"].fp32.value == trained.score(rows[:1000], labels[:1000]) > 0.9
    top5 = top_k_accuracy_score(labels[:1000], trained.predict_proba(rows[:1000]), k=5)
    assert found.metrics["top5"].fp32.value == top5

    damaged = onnx.load(bundle.onnx_path)
    (tensor,) = (tensor for tensor in damaged.graph.initializer if np.prod(tensor.dims) == first.size)
    values = onnx.numpy_helper.to_array(tensor).copy()
    values.ravel()[::3] = 0
    tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    onnx.save(damaged, bundle.onnx_path)
    run = cli("evaluate", "half", "--data", "digits", "--max-drop", "0.5")
    assert (run.exit_code, "Failed: top-1 drops" in run.stdout) == (1, True)
