"""The backend on ONNX Runtime, with standard ops in place of Peaks_TRT. It is no evidence about TensorRT."""

import tempfile
from pathlib import Path

import onnx
import onnx.inliner
import onnx.parser

from migrate.targets import Target
from tests.runtime.cpu_backend import OnCpu

PEAKS = """
    <domain: "trt.plugins", opset_import: ["": {opset}]>
    Peaks_TRT <gain, offsets, first> (x) => (y, where) {{
        gain = Constant <value_float: float = @gain> ()
        offsets = Constant <value_floats: floats = @offsets> ()
        first = Constant <value_int: int = @first> ()
        column = Constant <value_ints = [-1, 1, 1]> ()
        rows = Constant <value_ints = [0, 0, -1]> ()
        scaled = Mul(x, gain)
        shift = Reshape(offsets, column)
        y = Add(scaled, shift)
        flat = Reshape(x, rows)
        best = ArgMax <axis = 2, keepdims = 0> (flat)
        counted = Add(best, first)
        where = Cast <to = 6> (counted)
    }}"""


class WithPeaks(OnCpu):
    target, has_library = Target((8, 5)), False

    def load_plugins(self, libraries):
        self.has_library |= any(Path(path).name == "libpeaks.so" for path in libraries)

    def plugin_names(self):
        return {"Peaks_TRT"} if self.has_library else set()

    def build(self, request):
        model = onnx.load(request.model)
        model.functions.append(onnx.parser.parse_function(PEAKS.format(opset=model.opset_import[0].version)))
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(onnx.inliner.inline_local_functions(model), Path(folder, "model.onnx"))
            return super().build(request._replace(model=Path(folder, "model.onnx")))
