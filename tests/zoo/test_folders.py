"""A batch takes what `convert` takes, says what it leaves out, and replaces only what it wrote."""

import json
from pathlib import Path, PurePosixPath

import numpy as np
import pytest

import migrate
from migrate.zoo import discover, plan, run, summary
from tests.helpers import cli, save, small_cnn
from tests.zoo.models import dense, zoo_of


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("data_at", ["defaults", "flags", "model"])
@pytest.mark.parametrize("precision_at", ["defaults", "flags", "model"])
def test_int8_and_its_data_may_stand_at_any_level(precision_at, data_at):
    levels = {"defaults": {}, "flags": {}, "model": {"model": "m.pb"}}
    levels[precision_at]["precision"] = "int8"

    def jobs():
        Path("zoo.yaml").write_text(json.dumps({"defaults": levels["defaults"], "models": [levels["model"]]}))
        return plan.plan(Path("zoo.yaml").resolve(), None, run.read_defaults(levels["flags"], False, None), print)

    assert jobs()[0].options == {"precision": "int8"}  # The model may have trained ranges.
    levels[data_at]["data"] = "data"
    assert jobs()[0].options == {"precision": "int8", "data": Path("data").resolve()}


def test_an_int8_convolution_ends_as_it_does_in_convert():
    save(zoo_of(Path("zoo"), 0), lambda tf: small_cnn(tf, (1, 6, 8, 3)))
    Path("data").mkdir()
    for number in range(16):
        np.save(f"data/{number}.npy", np.random.default_rng(number).normal(size=(1, 6, 8, 3)).astype("f4"))
    Path("zoo.yaml").write_text("models: [{model: zoo/model.pb, name: a}, {model: zoo/model.pb, name: b, target: 8.5}]")
    done = cli("batch", "zoo.yaml", "--precision", "int8", "--data", "data", "--json", "-j", 1)
    assert done.exit_code == 0, done.output
    for model, target in zip(json.loads(done.stdout)["models"], (None, "8.5"), strict=True):
        alone = migrate.convert("zoo/model.pb", "alone", precision="int8", data="data", target=target)
        assert (model["status"], model["warnings"]) == (alone.status, alone.warnings)
    assert "copies of their data" in done.stdout


def test_files_of_unread_formats_are_named():
    unread = {"b.tflite": b"", "c.bin": b"\x1c\0\0\0TFL3", "d/e.pt": b"PK", "f.weights.h5": b"", "g.index": b"\0"}
    unread |= {"js/model.json": b'{"format": "graph-model"', "net.xyz": b"\x08\x07", "more.7z": b"7z"}
    others = {"a.onnx": b"\x08", "a.onnx.data": b"\0", "k.meta": b"\0", "k.index": b"\0", "k.data-0-of-1": b"\0"}
    others |= {"cat.jpg": b"\0", "labels.txt": b"cat", "README": b"text"}
    notes = []
    files = {PurePosixPath(name): head for name, head in (unread | others).items()}
    assert list(map(str, discover.choose(files, False, notes.append))) == ["a.onnx", "k.meta"]
    assert {name for note in notes for name in note.split("): ")[1].split(". ")[0].split(", ")} == set(unread)


def test_remedies_are_printed_and_nothing_else_is_replaced():
    (zoo_of(Path("a/zoo"), 1) / "empty.pb").touch()
    for _ in range(2):
        assert "Copy or download the model again." in cli("batch", "a/zoo", "--no-build", "-j", 1).stdout
    save(zoo_of(Path("b/zoo"), 0), dense(7), "m00.pb")
    with pytest.raises(migrate.InputError, match="bundle of another model"):
        migrate.batch("b/zoo", build=False)
    for name in summary.SUMMARIES:
        ours = (path := Path("zoo-trt", name)).read_bytes()
        path.write_text("mine")
        with pytest.raises(migrate.InputError, match=f"{name} would be replaced"):
            migrate.batch("a/zoo", build=False)
        path.write_bytes(ours)
    migrate.batch("a/zoo", build=False, watch=lambda model: Path("zoo-trt/junit.xml").write_text("mine"))
    assert Path("zoo-trt/junit.xml.old").read_text() == "mine"
