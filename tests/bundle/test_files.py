"""Only what a bundle's record lists is ever deleted or overwritten, and no folder shows more than it did."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest

import migrate
from migrate.bundle import ownership
from migrate.bundle.folder import Bundle
from migrate.bundle.staging import Outcome, publish
from migrate.legacy import uff
from tests.diagnosis.faults import deep, spoil_convolution
from tests.helpers import cli, graph_def, save, weights
from tests.zoo.models import dense, with_op


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path, dense(0))
    earlier = os.umask(0o022)
    yield
    os.umask(earlier)


def convert(model="model.pb", folder="out", **options):
    return migrate.convert(model, folder, build=False, **options)


def fail(model="model.pb", **options):
    with pytest.raises(migrate.MismatchError) as caught:
        convert(model, lowerings={"Tanh": lambda op, x: x.apply("Neg")}, **options)
    return caught.value.failed_dir


def write(name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("mine")
    return Path(name)


def mode(name):
    return stat.S_IMODE(os.stat(name).st_mode)


def as_stored_earlier(folder, listed, lacking=("runtime.zip",)):
    """Earlier bundles have no runtime.zip, a checker only for a target, and the oldest no list of their files."""
    report = ownership.record(Path(folder))
    files = [name for name in report.pop("files") if name not in lacking]
    report |= {"files": files} if listed else {}
    for name in lacking:
        Path(folder, name).unlink()
    Path(folder, "report.json").write_text(json.dumps(report))


@pytest.mark.parametrize("listed", [True, False])
def test_a_file_with_a_bundles_kind_of_name_is_still_the_users(listed):
    convert()
    assert set(Bundle.open("out").report.files) == ownership.entries(Path("out"))
    as_stored_earlier("out", listed, ("runtime.zip", "check.py", "trtexec.sh"))
    names = "check.py trtexec.sh candidate-mine.onnx diagnosis/notes.txt samples/099.npz model.engine target.engine"
    for name in (*names.split(), "diagnosis/minimal/model.onnx", "diagnosis/diagnosis.json"):
        mine = write(f"out/{name}")
        with pytest.raises(migrate.InputError, match=name):
            convert()
        assert mine.read_text() == "mine"
        mine.unlink()
        shutil.rmtree("out/diagnosis", ignore_errors=True)


@pytest.mark.parametrize("listed", [True, False])
def test_all_that_trt_migrate_wrote_is_replaced(listed):
    convert(save(Path(), deep, "deep.pb"), target="8.2")
    spoil_convolution(Path("out"), 0.5)
    assert cli("build", migrate.diagnose("out").minimal_path).exit_code == 1
    as_stored_earlier("out", listed)
    convert()
    assert "diagnosis" not in os.listdir("out")
    assert ownership.entries(Path("out")) == set(Bundle.open("out").report.files)


def test_diagnose_keeps_the_users_files():
    convert(save(Path(), deep, "deep.pb"))
    spoil_convolution(Path("out"), 0.5)
    mine = [write(f"out/diagnosis/{name}") for name in ("minimal/notes.txt", "reference/notes.txt", "notes.txt")]
    write("out/diagnosis/diagnosis.html")
    for _ in range(2):
        assert migrate.diagnose("out").node == "conv3"
    migrate.diagnose("out", store=True)
    assert {path.read_text() for path in (*mine, Path("out/diagnosis/diagnosis.html.old"))} == {"mine"}
    assert len(list(Path("out").rglob("*.old*"))) == 1


def test_what_is_saved_during_an_update_stays():
    convert()
    write("out/notes.txt").write_text("first")
    write("out/gone.txt")
    write("out/model.engine")

    def fill(folder):
        (folder / "model.engine").unlink()
        (folder / "model.engine").write_text("built")
        os.unlink("out/gone.txt")
        for name in ("notes.txt", "model.onnx", "new.txt"):
            write("edited").replace(f"out/{name}")
        return Outcome(Bundle.open(folder).report, lambda bundle: "page")

    publish(Path("out"), fill, update=True)
    assert {Path("out", n).read_text() for n in ("notes.txt", "model.onnx", "new.txt", "model.engine.old")} == {"mine"}
    assert Path("out/model.engine").read_text() == "built"
    foreign = ownership.entries(Path("out")) - ownership.of_bundle(Path("out"))
    assert foreign == {"notes.txt", "new.txt", "model.engine.old"}
    assert len(list(Bundle.open("out").samples())) > 1


def test_what_is_saved_during_a_conversion_stays():
    convert()
    convert(progress=lambda kind, text: write("out/samples/notes.txt"))
    assert ownership.entries(Path("out")) == {*Bundle.open("out").report.files, "samples/notes.txt"}


def test_inputs_and_notes_in_a_failed_folder_stay():
    failed = fail()
    before = ownership.entries(failed)
    convert(failed / "model.onnx")
    assert ownership.entries(failed) == before
    write(failed / "notes.txt")
    assert fail().name == "out.failed-2"
    convert()
    assert ownership.entries(failed) == {*before, "notes.txt"}
    (failed / "notes.txt").unlink()
    convert()
    assert sorted(os.listdir()) == ["model.pb", "out"]


def test_the_default_folder_belongs_to_one_model():
    convert(folder=None)
    convert(save(Path(), dense(1)), None)
    Path("other").mkdir()
    before = Path("model-trt/model.onnx").read_bytes()
    for other in (save(Path("other"), dense(2)), graph_def(dense(2))):
        with pytest.raises(migrate.InputError, match="bundle of another model"):
            convert(other, None)
    assert cli("convert-to-uff", save(Path(), dense(3), "model.graph")).exit_code == 2
    assert Path("model-trt/model.onnx").read_bytes() == before
    convert(shutil.copy("model.pb", "other"), None)
    convert(graph_def(dense(2)), "model-trt")


def test_a_private_folder_stays_private_and_the_copies_are_named():
    Path("out").mkdir(0o700)
    result = convert(data=weights(2, 4))
    assert any("copies" in note for note in result.notes)
    Path("out/samples").chmod(0o710)
    assert not any("copies" in note for note in convert().notes)
    assert (mode("out"), mode("out/samples")) == (0o700, 0o710)
    Path("out.failed").mkdir()
    with pytest.raises(migrate.ConversionError):
        convert(graph_def(with_op("Qr")))
    assert mode("out.failed") == 0o700


def test_the_legacy_writers_keep_what_is_there():
    write("model_preprocessed.pb")
    for _ in range(2):
        uff.from_tensorflow_frozen_model("model.pb", ["y"], output_filename="model.uff", write_preprocessed=True)
    assert [path.read_text() for path in Path().glob("*.old*")] == ["mine"]
    with pytest.raises(migrate.InputError, match="replace the input"):
        uff.from_tensorflow_frozen_model("model.pb", ["y"], output_filename="model.pb")
    assert cli("convert-to-uff", "model_preprocessed.pb", "-o", "model.uff", "--write-preprocessed").exit_code == 2
