"""A UFF file converts with the old engine's bindings, and a damaged one is refused quickly."""

import resource

import numpy as np
import pytest

import migrate
from migrate.errors import MigrateError
from tests.frontends.uff.files import Uff, lenet, random, ssd
from tests.helpers import cli, graph_def
from tests.pipeline.graphs import assert_close, noise, run_onnx


def lenet_in_numpy(x, dtype=np.float32):
    kernel, bias, dense = (random(*shape, dtype=dtype) for shape in ((3, 3, 3, 4), (4,), (80, 7)))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    features = np.maximum(np.einsum("nhwcij,ijck->nhwk", windows, kernel.astype(np.float32)) + bias, 0)
    logits = features.reshape(-1, 4, 2, 5, 2, 4).max((2, 4)).reshape(-1, 80) @ (dense / 4).astype(np.float32)
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def lenet_in_tensorflow(tf, bias=1):
    x = tf.nn.conv2d(tf.placeholder(tf.float32, [None, 8, 10, 3], "x"), random(3, 3, 3, 4), 1, "SAME", name="conv")
    x = tf.nn.max_pool(tf.nn.relu(x + bias * random(4), "features"), 2, 2, "VALID")
    tf.nn.softmax(tf.matmul(tf.reshape(x, [-1, 80]), random(80, 7) / 4, name="logits"), name="scores")


def written(folder, content, name="model.uff"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else bytes(content))
    return folder / name


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("as_text", [False, True], ids=["binary", "text"])
def test_a_file_alone(tmp_path, dtype, as_text):
    model = lenet(dtype=dtype)
    path = written(tmp_path, model.text(skip_weights=False) if as_text else model, "no-suffix")
    result = migrate.convert(path, tmp_path / "out", inputs={"x": (2, 8, 10, 3)}, build=not as_text)
    assert "the UFF graph evaluated on the CPU" in result.verdict
    x = noise(2, 8, 10, 3)
    assert_close(run_onnx(result.onnx_path, x=x)["scores"], lenet_in_numpy(x, dtype))


def test_the_old_bindings(tmp_path):
    result = migrate.convert(written(tmp_path, lenet()), tmp_path / "out", io_layout="uff", build=False)
    x = noise(1, 8, 10, 3)
    assert_close(run_onnx(result.onnx_path, x=x.transpose(0, 3, 1, 2))["scores"], lenet_in_numpy(x))


@pytest.mark.parametrize(("bias", "status"), [(1, 0), (2, 1)], ids=["its own graph", "another graph"])
def test_a_frozen_graph_as_the_reference(tmp_path, bias, status):
    frozen = written(tmp_path, graph_def(lambda tf: lenet_in_tensorflow(tf, bias)).SerializeToString(), "frozen.pb")
    run = cli("convert", written(tmp_path, lenet()), "--reference", frozen, "-o", tmp_path / "out", "--no-build")
    assert run.exit_code == status
    assert "TensorFlow" in run.output


def test_a_dump_without_weights_is_inspected_and_refused(tmp_path):
    path = written(tmp_path, lenet().text(), "model.pbtxt")
    found = migrate.inspect(path)
    assert [spec.name for spec in (*found.inputs, *found.outputs)] == ["x", "scores"]
    run = cli("convert", path, "-o", tmp_path / "out")
    assert run.exit_code == 2
    assert "text dump without weights" in run.output


def cycle(u):
    u["conv"].inputs[0] = "features"


def missing_weight(u):
    del u.meta.referenced_data["weights_kernel"]


def short_weight(u):
    u.meta.referenced_data["weights_kernel"].blob = b"1234"


def absurd_weight(u):
    u["kernel"].fields["shape"].i_list.val[:] = [2**40, 2**40]


def absurd_input(u):
    u["x"].fields["shape"].i_list.val[:] = [1, 2**20, 2**20, 3]


def missing_node(u):
    u["conv"].inputs[0] = "nowhere"


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (cycle, "cycle through"),
        (missing_weight, "'weights_kernel', which is missing"),
        (short_weight, "takes 432 bytes, and has 4"),
        (absurd_weight, "absurd shape"),
        (absurd_input, "absurd shape"),
        (missing_node, "'nowhere', which is not in the graph"),
    ],
)
def test_damage_is_named(tmp_path, spoil, cause):
    spoil(model := lenet())
    run = cli("convert", written(tmp_path, model), "-o", tmp_path / "out")
    assert run.exit_code == 2
    assert cause in run.output
    assert [path.name for path in tmp_path.iterdir()] == ["model.uff"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cut.uff", bytes(lenet())[:700], "cut short"),
        ("picture.uff", b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "picture.uff"),
        ("model.etlt", b"\x07\0\0\0input_1" + np.random.default_rng(0).bytes(4000), "TAO"),
    ],
    ids=["truncated", "foreign", "encrypted"],
)
def test_what_is_no_whole_uff_file(tmp_path, name, content, cause):
    run = cli("convert", written(tmp_path, content, name), "-o", tmp_path / "out")
    assert run.exit_code == 2
    assert cause in run.output


def mutated_bytes(raw, rng):
    data = bytearray(raw)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(len(data)))
        data[at : at + int(rng.choice([1, 1, 1, 0, 5]))] = rng.bytes(1)
    return bytes(data)


def mutated_fields(model, rng):
    """Still a whole message, so that the damage gets past the parser."""
    node = model.nodes[int(rng.integers(len(model.nodes)))]
    odd = int(rng.choice([-(2**40), -3, -1, 0, 1, 2, 7, 5000, 2**31, 2**62]))
    kind, keys = rng.integers(4), sorted(node.fields)
    if kind == 0 or not keys:
        node.inputs[:] = list(rng.choice([other.id for other in model.nodes], rng.integers(4)))
    elif kind == 1:
        del node.fields[str(rng.choice(keys))]
    elif (field := node.fields[str(rng.choice(keys))]).i_list.val and kind == 2:
        field.i_list.val[int(rng.integers(len(field.i_list.val)))] = odd
    else:
        field.i = odd
    return bytes(model)


@pytest.mark.parametrize("make", [lenet, ssd])
def test_seeded_mutations_convert_or_are_refused(tmp_path, make, request):
    rounds = 3000 if request.config.getoption("--hypothesis-profile", None) == "long" else 150
    migrate.convert(bytes(make()), tmp_path / "out", build=False)
    before, refused = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0
    for seed in range(rounds):
        rng = np.random.default_rng(seed)
        content = mutated_fields(make(), rng) if seed % 2 else mutated_bytes(bytes(make()), rng)
        try:
            migrate.convert(written(tmp_path, content), tmp_path / "out", build=False)
        except MigrateError as error:
            assert not isinstance(error, migrate.MismatchError), f"seed {seed}"  # noqa: PT017
            refused += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}") from error
    assert 0 < refused < rounds
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 1 << 20  # KiB


def test_a_file_that_computes_nothing(tmp_path):
    model = Uff()
    with pytest.raises(migrate.InputError, match="computes nothing"):
        migrate.convert(bytes(model.finish(model.input([1, 4]))), tmp_path / "out")
