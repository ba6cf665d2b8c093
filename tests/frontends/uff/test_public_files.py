"""UFF files that other people published."""

import pytest

import migrate
from tests.frontends.uff.files import with_seeded_weights

BINARIES = {
    "all_cnn": {"input_layer_1": "1x28x28x1"},
    "all_cnn_test": {"input_image": "1x28x28x1"},
    "dehazenet_b": {"input": "1x48x64x1"},
    "lenet5_tkkhuu": None,
    "thanusan_cnn": None,
    "thanusan_model": None,
}
DUMPS = ["v1_coco", "v1_egohands", "v1_thermal", "v2_coco", "v2_egohands"]


@pytest.mark.parametrize("name", BINARIES)
def test_a_binary_builds(shared, tmp_path, name):
    (path,) = (shared / "uff/files" / name).glob("*.uff")
    assert migrate.convert(path, tmp_path / "out", inputs=BINARIES[name]).engine_path.stat().st_size


@pytest.mark.parametrize(
    ("name", "fault"), [("thanusan_attention", "lacks the values of"), ("thanusan_degenerate", "computes nothing")]
)
def test_a_faulty_binary_is_refused(shared, tmp_path, name, fault):
    (path,) = (shared / "uff/files" / name).glob("*.uff")
    with pytest.raises(migrate.InputError, match=fault):
        migrate.convert(path, tmp_path / "out")


@pytest.mark.parametrize("name", DUMPS)
def test_an_ssd_dump_builds_with_seeded_weights(shared, tmp_path, name):
    (path,) = (shared / f"uff/files/ssd_mobilenet_{name}_text").glob("*.pbtxt")
    result = migrate.convert(with_seeded_weights(path.read_text()), tmp_path / "out", io_layout="uff")
    assert [spec.shape[-2:] for spec in result.outputs] == [[100, 7], [1, 1]]
    assert result.engine_path.stat().st_size
