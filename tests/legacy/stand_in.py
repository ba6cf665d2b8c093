"""An engine with the calls of TensorRT 10 and no older ones, on ONNX Runtime. It is no evidence about TensorRT."""

from types import SimpleNamespace

import numpy as np
import onnxruntime as ort

from migrate.bundle.folder import Bundle
from migrate.legacy import tensorrt as trt
from migrate.runtime.backends.common import NETWORK_NAME
from tests.runtime.cpu_backend import array_at


class Engine:
    def __init__(self, bundle, name=NETWORK_NAME):
        report = Bundle.open(bundle).report
        self.specs, self.inputs = {s.name: s for s in (*report.inputs, *report.outputs)}, report.inputs
        self.name, self.num_io_tensors = name, len(self.specs)
        self.session = ort.InferenceSession(Bundle.open(bundle).onnx_path)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def get_tensor_name(self, index):
        return list(self.specs)[index]

    __getitem__ = get_tensor_name

    def get_tensor_shape(self, name):
        return trt.Dims(self.specs[name].shape)

    def get_tensor_dtype(self, name):
        return getattr(trt, self.specs[name].dtype)

    def get_tensor_mode(self, name):
        return trt.TensorIOMode.INPUT if self.specs[name] in self.inputs else trt.TensorIOMode.OUTPUT

    def get_tensor_profile_shape(self, name, profile):
        return [trt.Dims(shape) for shape in self.specs[name].profile(profile)]

    def create_execution_context(self):
        return Context(self)


class Context(SimpleNamespace):
    __enter__, __exit__ = Engine.__enter__, Engine.__exit__

    def __init__(self, engine):
        self.engine, self.addresses, self.shapes = engine, {}, {s.name: tuple(s.shape) for s in engine.specs.values()}

    def get_tensor_shape(self, name):
        return trt.Dims(self.shapes[name])

    def set_input_shape(self, name, shape):
        self.shapes[name] = tuple(shape)
        results = self._run(lambda spec: np.zeros(self.shapes[spec.name], spec.dtype))
        self.shapes.update({name: result.shape for name, result in results.items()})
        return True

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream_handle):
        if any(-1 in self.shapes[spec.name] for spec in self.engine.inputs):
            return False
        results = self._run(lambda s: array_at(self.addresses[s.name], self.shapes[s.name], np.dtype(s.dtype)))
        for name, result in results.items():
            array_at(self.addresses[name], result.shape, result.dtype)[...] = result
        return True

    def execute_v2(self, bindings):
        self.addresses = dict(zip(self.engine.specs, bindings, strict=True))
        return self.execute_async_v3(0)

    def _run(self, read):
        session = self.engine.session
        results = session.run(None, {spec.name: read(spec) for spec in self.engine.inputs})
        return dict(zip((output.name for output in session.get_outputs()), results, strict=True))
