"""TensorRT-RTX: it builds without a GPU, compiles its kernels when an engine loads, and has no plugins."""

import hashlib
import os
import threading
from contextlib import contextmanager
from typing import Any, Iterator, Optional, Sequence

from migrate.errors import ConversionError
from migrate.runtime import caches
from migrate.runtime.backends.interface import Backend, BuildRequest, Context
from migrate.runtime.backends.tensorrt10 import NamedContext, TensorRT10
from migrate.runtime.cuda import Gpu
from migrate.targets import RTX, Target

TF32_VARIABLE = "NVIDIA_TF32_OVERRIDE"
NO_INT8_CONVOLUTION = "CHECK(dtype == myelinTypeFloat || dtype == myelinTypeHalf"
TURING = (7, 5)
_environment = threading.RLock()


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    """TensorRT-RTX ignores its own TF32 flag and obeys a variable, which must be the same to build and to load."""
    with _environment:
        before = os.environ.pop(TF32_VARIABLE, None)
        if not allowed:
            os.environ[TF32_VARIABLE] = "0"
        try:
            yield
        finally:
            os.environ.pop(TF32_VARIABLE, None)
            if before is not None:
                os.environ[TF32_VARIABLE] = before


class TensorRTRtx(TensorRT10):
    builds_without_gpu = True
    remarks = (f"Your own code must set {TF32_VARIABLE}=0 to load this engine. migrate.Engine does it for you.",)

    def __init__(self, module: Any, gpu: Optional[Gpu], was_imported: bool = False) -> None:
        """`was_imported` tells that other code has had the module, and so may have made a builder.

        After a builder that was made without the variable, a strict engine gets TF32 kernels. They must not be stored.
        """
        super().__init__(module, gpu)
        self.stores_kernels = not was_imported or os.environ.get(TF32_VARIABLE) == "0"

    def _target(self) -> Target:
        return RTX

    def _register_stock_plugins(self) -> None:
        pass

    def load_plugins(self, libraries: Sequence[str]) -> None:
        Backend.load_plugins(self, libraries)

    def build(self, request: BuildRequest) -> bytes:
        with _tf32(request.tf32):
            return super().build(request._replace(quick=False))  # It times no kernels anyway.

    def compile(self, builder: Any, network: Any, config: Any, files: Any) -> Any:
        if self.gpu is not None and self.gpu.capability == TURING:  # By default it builds for Ampere and later only.
            config.num_compute_capabilities = 1
            config.set_compute_capability(self.trt.ComputeCapability.SM75, 0)
        return builder.build_serialized_network(network, config)

    def _build_error(self, request: BuildRequest) -> ConversionError:
        if any(NO_INT8_CONVOLUTION in message for message in self.errors):
            advice = "Build with tensorrt or TensorRT-RTX 1.7, or convert again with this version installed."
            return ConversionError(f"{self.library} has no INT8 convolution.", advice)
        return super()._build_error(request)

    def load(self, plan: bytes) -> Context:
        try:
            with _tf32(False):
                return super().load(plan)
        except ConversionError:
            if not any(TF32_VARIABLE in message for message in self.errors):
                raise
        with _tf32(True):
            return super().load(plan)

    def _create_context(self, engine: Any, plan: bytes) -> Optional[Context]:
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(self.trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        # By default, kernels for a new shape are swapped in later, so a validation would test others than users get.
        config.dynamic_shapes_kernel_specialization_strategy = self.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        # With cached kernels, a TF32 engine is not refused under the strict setting, and then runs at fp32's speed.
        key = f"{self.library} {self.require_gpu().name} {hashlib.sha256(plan).hexdigest()}"
        key = key if TF32_VARIABLE in os.environ else ""
        kernels, stored = config.create_runtime_cache(), caches.load(key)
        if stored:
            kernels.deserialize(stored)
        config.set_runtime_cache(kernels)
        context = engine.create_execution_context(config)
        cache = config, kernels, key, len(stored), self.stores_kernels
        return _Context(self.trt, engine, context, cache) if context else None

    def _load_error(self, *advice: str) -> ConversionError:
        return super()._load_error(
            "Its default package needs driver 580. `trt-migrate doctor` names the one for this driver."
            if self.require_gpu().cuda_version < (13, 0)
            else "",
            "From 1.7 on it refuses data-centre GPUs such as the H100: install 'tensorrt-rtx<1.7' or tensorrt.",
        )


class _Context(NamedContext):
    def __init__(self, trt: Any, engine: Any, context: Any, cache: Any) -> None:
        super().__init__(trt, engine, context)
        self._config, self._kernels, self._key, self._stored_size, self._stores = cache

    def _select(self, profile: int, stream: int) -> None:
        with _tf32(not self._key):  # Each profile's kernels load on their first use.
            super()._select(profile, stream)

    def can_record(self, stream: int) -> bool:
        context: Any = self._context
        return super().can_record(stream) and bool(context.is_stream_capturable(stream))

    def close(self) -> None:
        compiled = bytes(self._kernels.serialize() or b"")
        if self._key and self._stores and len(compiled) > self._stored_size:
            caches.save(self._key, compiled)
        super().close()
