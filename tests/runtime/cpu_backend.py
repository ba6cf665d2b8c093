"""A backend on ONNX Runtime, over a stand-in for CUDA's driver that works in host memory.

It lets CI test the runtime's logic. It is no evidence about TensorRT. A model's metadata can ask for faults:
"build" (it does not build), "crash" (the builder dies), "unsteady" (every third run is off by that much) and
"milliseconds" (what the clock gives for a run).
"""

import ast
import ctypes
import itertools
import os
import signal

import numpy as np
import onnx
import onnxruntime as ort

from migrate.bundle.report import profile_numbers
from migrate.errors import ConversionError
from migrate.runtime.backends.interface import Backend, Context
from migrate.runtime.cuda import Gpu
from migrate.targets import Target


class Driver:
    """Calls that are not listed succeed, and do nothing."""

    def __init__(self):
        self.memory, self.clock, self.events, self.graphs, self.recording = {}, 0.0, {}, {}, None
        self.handles, self.copied_to_host = itertools.count(1), 0
        self.host = set()

    def __getattr__(self, name):
        return lambda *arguments: 0

    def new_handle(self, result, *_):
        result._obj.value = next(self.handles)

    cuStreamCreate = cuEventCreate = cuDevicePrimaryCtxRetain = new_handle

    def cuDeviceGetName(self, name, *_):
        name.value = b"stand-in GPU"

    def cuDeviceGetCount(self, result):
        result._obj.value = 1

    def cuMemAlloc_v2(self, result, size):
        block = np.full(size.value + 256, 0x55, np.uint8)
        result._obj.value = -(-block.ctypes.data // 256) * 256
        self.memory[result._obj.value] = block

    def cuMemAllocHost_v2(self, result, size):
        self.cuMemAlloc_v2(result, size)
        self.host.add(result._obj.value)

    def cuMemFree_v2(self, address):
        del self.memory[address.value]
        self.host.discard(address.value)

    cuMemFreeHost = cuMemFree_v2

    def cuPointerGetAttribute(self, result, _, address):
        return int(address.value not in self.memory)

    def cuMemcpyAsync(self, target, source, size, _):
        self.copied_to_host += size.value * (target.value in self.host)
        ctypes.memmove(target, source, size.value)

    def cuMemsetD8Async(self, target, byte, size, _):
        ctypes.memset(target, byte, size.value)

    def cuEventRecord(self, event, _):
        self.events[event.value] = self.clock

    def cuEventElapsedTime(self, result, start, end):
        result._obj.value = self.events[end.value] - self.events[start.value]

    def cuStreamBeginCapture_v2(self, *_):
        self.recording = []

    def cuStreamEndCapture(self, _, result):
        self.new_handle(result)
        self.graphs[result._obj.value], self.recording = self.recording, None

    def cuGraphInstantiate_v2(self, result, graph, *_):
        result._obj.value = graph.value

    def cuGraphLaunch(self, graph, _):
        for work in self.graphs[graph.value]:
            work()


def array_at(address, shape, dtype):
    return np.ndarray(shape, dtype, (ctypes.c_byte * (int(np.prod(shape)) * dtype.itemsize or 1)).from_address(address))


class Session(Context):
    def __init__(self, plan, driver):
        model = onnx.load_from_string(plan)
        self.driver, self.faults = driver, {entry.key: entry.value for entry in model.metadata_props}
        options = ort.SessionOptions()
        options.graph_optimization_level, options.log_severity_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
        self.session, self.runs, self.report = ort.InferenceSession(plan, options), 0, lambda *_: None
        sides = self.session.get_inputs(), self.session.get_outputs()
        self.inputs, self.outputs = ([tensor.name for tensor in side] for side in sides)
        kinds = {tensor.name: tensor.type[7:-1] for side in sides for tensor in side}
        self.dtypes = {name: np.dtype({"float": "f4"}.get(kind, kind)) for name, kind in kinds.items()}
        self.on_host, self.scratch_size, self.profiles = set(), 0, ast.literal_eval(self.faults["profiles"])

    def resize(self, profile, shapes, scratch, stream):
        self.shapes = dict(shapes)
        results = self.session.run(None, {name: np.zeros(shape, self.dtypes[name]) for name, shape in shapes.items()})
        return {name: result.shape for name, result in zip(self.outputs, results, strict=True)}

    def enqueue(self, addresses, stream):
        def work(shapes=self.shapes):
            feed = {name: array_at(addresses[name], shape, self.dtypes[name]) for name, shape in shapes.items()}
            self.runs += 1
            for name, result in zip(self.outputs, self.session.run(None, feed), strict=True):
                drift = float(self.faults.get("unsteady", 0)) * (self.runs % 3 == 0)
                array_at(addresses[name], result.shape, result.dtype)[...] = result + drift if drift else result
            self.driver.clock += float(self.faults.get("milliseconds", 1))
            self.report("everything", 1.0)

        work() if self.driver.recording is None else self.driver.recording.append(work)
        return True

    def report_layers(self, report):
        self.report = report

    def close(self):
        del self.session


class OnCpu(Backend):
    library, target = f"onnxruntime {ort.__version__}", Target((10, 0))

    def __init__(self):
        self.driver = Driver()
        super().__init__(Gpu(self.driver))

    def build(self, request):
        model = onnx.load(request.model)
        faults = {entry.key: entry.value for entry in model.metadata_props}
        if "crash" in faults:
            os.kill(os.getpid(), signal.SIGSEGV)
        if "build" in faults:
            raise ConversionError(f"{self.library} cannot build the engine.")
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in request.marked)
        numbers = profile_numbers(request.inputs)
        profiles = [{s.name: tuple(map(tuple, s.profile(index)[::2])) for s in request.inputs} for index in numbers]
        onnx.helper.set_model_props(model, {**faults, "profiles": repr(profiles)})
        return model.SerializeToString()

    def load(self, plan):
        try:
            return Session(plan, self.driver)
        except Exception as error:
            raise ConversionError(f"{self.library} cannot load this engine.") from error


class WithoutGpu(OnCpu):
    builds_without_gpu = True

    def __init__(self):
        super().__init__()
        self.gpu = None
