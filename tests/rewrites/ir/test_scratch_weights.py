"""The weight file of a check tells arrays apart without reading them."""

import numpy as np
import onnx

from rewrites.ir.serialise import ScratchWeightFile


def store(file, array):
    tensor = onnx.TensorProto()
    file.store(tensor, array)
    place = {entry.key: entry.value for entry in tensor.external_data}
    return file.path.read_bytes()[int(place["offset"]) :][: int(place["length"])]


def test_views_of_one_array_keep_their_own_values(tmp_path):
    file, array = ScratchWeightFile(tmp_path / "weights"), np.arange(1024, dtype=np.float32).reshape(32, 32)
    for view in (array[:16], array, array.T, array[16:], array[::-1], array[::2]):
        assert store(file, view) == view.tobytes()


def test_a_temporary_array_is_not_taken_for_an_earlier_one(tmp_path):
    file = ScratchWeightFile(tmp_path / "weights")
    for value in range(20):
        assert store(file, np.full(1024, value, np.float32)) == np.float32(value).tobytes() * 1024


def test_a_tied_weight_is_written_once(tmp_path):
    file, array = ScratchWeightFile(tmp_path / "weights"), np.arange(1024, dtype=np.float32)
    assert store(file, array) == store(file, array[:])
    assert file.path.stat().st_size == array.nbytes
