"""The backend on ONNX Runtime with a stand-in for the UFF parser. Its "UFF files" carry the old engine as ONNX."""

import os

import onnx

from migrate.errors import ConversionError
from migrate.frontends.uff.schema import MetaGraph
from tests.runtime.cpu_backend import OnCpu


def write_uff(path, model):
    """The model's metadata may name the only "order" that parses, or ask the parser to "abort"."""
    meta = MetaGraph(version=1)
    meta.graphs.add(id="main")
    meta.referenced_data["model"].blob = model.SerializeToString()
    path.write_bytes(meta.SerializeToString())
    return path


class WithUffParser(OnCpu):
    has_uff_parser = True

    def build_uff(self, request):
        model = onnx.load_from_string(MetaGraph.FromString(request.content).referenced_data["model"].blob)
        faults = {entry.key: entry.value for entry in model.metadata_props}
        if "abort" in faults:
            os.abort()
        ranks = {tensor.name: len(tensor.type.tensor_type.shape.dim) - 1 for tensor in model.graph.input}
        if (
            ranks != {n: len(s) for n, s in request.inputs.items()}
            or faults.get("order", request.order) != request.order
        ):
            raise ConversionError("The inputs do not fit the first layer.")
        profiles = [{name: ((1, *shape), (request.largest_batch, *shape)) for name, shape in request.inputs.items()}]
        onnx.helper.set_model_props(model, {"profiles": repr(profiles), "milliseconds": "2" if request.fp16 else "3"})
        return model.SerializeToString()
