"""What all TensorRTs share: the logger, the ONNX parser, optimisation profiles and the timing cache."""

import ctypes
import os
import re
from abc import abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterator, List, Optional, Sequence

import numpy as np

from migrate.bundle.report import profile_numbers
from migrate.errors import ConversionError, InputError
from migrate.runtime import caches
from migrate.runtime.backends.interface import Backend, BuildRequest, Context
from migrate.runtime.cuda import Gpu

if TYPE_CHECKING:
    from tensorrt import Builder, IBuilderConfig, INetworkDefinition

NETWORK_NAME = "trt-migrate"
"""An engine keeps it. By this, `migrate.legacy` knows that the first axis is the batch which UFF left out."""
TYPES = {"FLOAT": "float32", "HALF": "float16"}
CUT = "Cut the graph before the node that is named with --output, or after it with --input."
PLUGIN_ADVICE = {
    "must be V2Ext": "Derive the plugin from IPluginV2Ext: an ONNX network takes no plain IPluginV2.",
    "the plugin does not support": "The plugin's supportsFormat must accept the type of each of its outputs.",
    "Plugin not found": "State the plugin's version or namespace:  --set NODE.plugin_version=2",
    "Could not create (the )?plugin": "Check the plugin's fields. --set NODE.FIELD=2.0 changes a value and its type.",
}


class TensorRT(Backend):
    def __init__(self, module: Any, gpu: Optional[Gpu]) -> None:
        super().__init__(gpu)
        self.trt, errors = module, self.errors
        self.library = f"{module.__name__.replace('_', '-')} {module.__version__}"

        def log(_: object, severity: Any, message: str) -> None:
            is_cause = "Myelin error" in message  # TensorRT 8 only warns of why its compiler gave up a layer.
            if is_cause or int(severity) <= int(module.ILogger.Severity.ERROR):
                errors[:] = [*errors[-19:], readable(message)]

        self.logger = type("Logger", (module.ILogger,), {"log": log})()
        self._register_stock_plugins()

    def _register_stock_plugins(self) -> None:
        self.trt.init_libnvinfer_plugins(self.logger, "")

    def load_plugins(self, libraries: Sequence[str]) -> None:
        """A library registers its plugins as it loads. It finds TensorRT's own libraries since they are loaded."""
        for path in libraries:
            try:
                ctypes.CDLL(os.path.abspath(path), ctypes.RTLD_GLOBAL)
            except OSError as error:
                advice = f"Check the path, and compile it against {self.library}."
                raise InputError(f"the plugin library {path} does not load: {error}.", advice) from error

    @abstractmethod
    def _network_flag(self) -> Any: ...

    @abstractmethod
    def _create_context(self, engine: Any, plan: bytes) -> Optional[Context]: ...

    def build(self, request: BuildRequest) -> bytes:
        if self.gpu is None and not self.builds_without_gpu:
            raise ConversionError(
                f"{self.library} cannot build without a GPU.", "Pass --no-build, or install tensorrt-rtx, which can."
            )
        builder: Builder = self.trt.Builder(self.logger)
        network = builder.create_network(1 << int(self._network_flag()))
        parser = self.trt.OnnxParser(network, self.logger)
        self.errors.clear()
        if not parser.parse_from_file(str(request.model)):
            lines = [self._parser_error(parser.get_error(index)) for index in range(parser.num_errors)]
            lines = _first(lines + self.errors, 10)
            raise ConversionError(f"{self.library} does not accept the model.", *lines, _advice(lines))
        network.name = NETWORK_NAME
        for layer in layers(network) if request.marked else ():
            for tensor in map(layer.get_output, range(layer.num_outputs)):
                if tensor is not None and tensor.name in request.marked and not tensor.is_network_output:
                    network.mark_output(tensor)
        config = builder.create_builder_config()
        self._add_profiles(builder, config, network, request)
        self._configure(config, network, request)
        plan = self._compile_quickly(builder, network, config) if request.quick else None
        if plan is None:
            plan = self.compile(builder, network, config, request.timings)
        if plan is None:
            raise self._build_error(request)
        return bytes(plan)

    def _add_profiles(
        self, builder: "Builder", config: "IBuilderConfig", network: "INetworkDefinition", request: BuildRequest
    ) -> None:
        specs = {spec.name: spec for spec in request.inputs}
        tensors = [network.get_input(index) for index in range(network.num_inputs)]
        for tensor in tensors:
            if tensor.is_shape_tensor:
                raise ConversionError(
                    f"the values of input {tensor.name!r} decide a shape inside the model.",
                    f"Pin it:  --set {tensor.name}=VALUE",
                )
            if tensor.name not in specs:
                raise ConversionError(
                    f"the model has an input {tensor.name!r} that the report lacks.", "Convert again."
                )
        for index in profile_numbers(request.inputs):
            profile = builder.create_optimization_profile()
            for spec in (specs[tensor.name] for tensor in tensors if -1 in specs[tensor.name].shape):
                profile.set_shape(spec.name, *map(self.trt.Dims, spec.profile(index)))
            config.add_optimization_profile(profile)

    def _configure(self, config: "IBuilderConfig", network: "INetworkDefinition", request: BuildRequest) -> None:
        config.profiling_verbosity = self.trt.ProfilingVerbosity.DETAILED
        if not request.tf32:
            config.clear_flag(self.trt.BuilderFlag.TF32)
        self._limit_workspace(config, request.workspace)

    def _limit_workspace(self, config: Any, size: Optional[int]) -> None:
        if size is not None:
            config.set_memory_pool_limit(self.trt.MemoryPoolType.WORKSPACE, size)

    def _compile_quickly(self, builder: "Builder", network: "INetworkDefinition", config: "IBuilderConfig") -> Any:
        """Build without the timing cache, which would keep the slow kernels. The config stays as it was."""
        level, config.builder_optimization_level = config.builder_optimization_level, 0
        plan = builder.build_serialized_network(network, config)
        config.builder_optimization_level = level
        return plan

    def compile(
        self, builder: "Builder", network: "INetworkDefinition", config: "IBuilderConfig", files: Sequence[Path]
    ) -> Any:
        """Build with the timings of this machine and of the bundle. Both get the new ones, even after a failure."""
        key, timings = f"{self.library} {self.require_gpu().name} timings", config.create_timing_cache(b"")

        def add(stored: bytes) -> None:
            if stored:
                timings.combine(config.create_timing_cache(stored), False)

        for stored in (caches.load(key), *(caches.read(path, key) for path in files)):
            add(stored)
        config.set_timing_cache(timings, ignore_mismatch=False)
        self.errors.clear()  # 8.5 complains of every stored cache that it will not be used, and then uses it.
        plan = builder.build_serialized_network(network, config)
        errors = list(self.errors)
        for path in files[:1]:
            caches.write(path, key, bytes(timings.serialize()))
        add(caches.load(key))  # Other builds may have ended meanwhile.
        caches.save(key, bytes(timings.serialize()))
        self.errors[:] = errors
        return plan

    def _parser_error(self, error: Any) -> str:
        return f"{error.node_name().partition('#')[0] or 'model'} ({error.node_operator()}): {readable(error.desc())}"

    def _build_error(self, request: BuildRequest) -> ConversionError:
        lacks_memory = any(re.search("insufficient (workspace|memory)|out of memory", e, re.I) for e in self.errors)
        advice = "Raise --workspace, or give a smaller shape range." if lacks_memory else _advice(self.errors)
        return ConversionError(f"{self.library} cannot build the engine.", *_first(self.errors, 3), advice)

    def load(self, plan: bytes) -> Context:
        self.errors.clear()
        self._runtime = getattr(self, "_runtime", None) or self.trt.Runtime(self.logger)
        engine = self._runtime.deserialize_cuda_engine(plan)
        context = self._create_context(engine, plan) if engine else None
        if context is None:
            raise self._load_error()
        return context

    def _load_error(self, *advice: str) -> ConversionError:
        lacks_plugin = any("plugin" in error.lower() for error in self.errors)
        return ConversionError(
            f"{self.library} cannot load this engine on the {self.require_gpu().name}.",
            *self.errors[-2:],
            "If it has a plugin of your own, name the library with --plugin." if lacks_plugin else "",
            "An engine loads only in the TensorRT version that built it. Build it here:  trt-migrate build BUNDLE",
            *advice,
        )


class TensorRTContext(Context):
    def __init__(self, trt: Any, engine: Any, context: Any) -> None:
        self._trt, self._engine, self._context, self._profile = trt, engine, context, 0

    def _select(self, profile: int, stream: int) -> None:
        if profile != self._profile:
            with suppress(RuntimeError):  # The logger has the cause, and the runner reports it.
                self._context.set_optimization_profile_async(profile, stream)
                self._profile = profile

    def report_layers(self, report: Callable[[str, float], None]) -> None:
        methods = {"report_layer_time": lambda _, name, milliseconds: report(name, milliseconds)}
        self._context.profiler = self._profiler = type("Profiler", (self._trt.IProfiler,), methods)()

    def close(self) -> None:
        del self._context, self._engine


def layers(network: "INetworkDefinition") -> Iterator[Any]:
    return map(network.get_layer, range(network.num_layers))


def numpy_type(dtype: Any) -> np.dtype:
    """`trt.nptype` fails on TensorRT 8 with NumPy 1.24 and later."""
    return np.dtype(TYPES.get(dtype.name, dtype.name.lower()))


def readable(message: str) -> str:
    """Return TensorRT's words without its source positions, and with the original model's node names."""
    return re.sub(r" In \w+ at /\S+|#\d+|^(\d+: )?\[\w+\.cpp::\S+\] ", "", " ".join(message.split()))[:400]


def _advice(errors: List[str]) -> str:
    return next((advice for sign, advice in PLUGIN_ADVICE.items() if re.search(sign, "\n".join(errors))), CUT)


def _first(lines: List[str], most: int) -> List[str]:
    return sorted(set(lines), key=lines.index)[:most]
