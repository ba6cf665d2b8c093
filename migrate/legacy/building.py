"""Build a script's network. One that is as `UffParser` left it gets its bundle's engine, which is validated."""

from __future__ import annotations

import logging
from typing import Any

from migrate.bundle.report import profile_numbers
from migrate.commands.build import build
from migrate.errors import ConversionError, InputError
from migrate.legacy.library import owner
from migrate.legacy.networks import Settings, settings_of
from migrate.legacy.parser import UffParser, parser_of
from migrate.runtime.backends.common import NETWORK_NAME
from migrate.runtime.backends.installed import machine, target_of
from migrate.runtime.cuda import find_gpu

NO_CHOICE = ("FP16", "TF32", "GPU_FALLBACK")
"""Flags that do not keep a script from getting the bundle's engine."""
CHOICES = (
    "default_device_type engine_capability builder_optimization_level "
    "num_optimization_profiles num_compute_capabilities runtime_platform"
).split()
_log = logging.getLogger("migrate")


class Plan(bytes):
    """A serialised engine. Like TensorRT's own, it has a size and can stand in a `with`."""

    @property
    def nbytes(self) -> int:
        return len(self)

    def __enter__(self) -> Plan:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class UnloadedEngine:
    """What TensorRT-RTX builds on a machine without a GPU: it can be saved, and no more."""

    def __init__(self, plan: Any) -> None:
        self._plan = plan

    def serialize(self) -> Any:
        return self._plan

    def __enter__(self) -> UnloadedEngine:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __getitem__(self, index: int) -> Any:
        return self.get_tensor_name(index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ConversionError(
            "the engine is built, and there is no GPU to load it on.", "`trt-migrate doctor` says why."
        )


def build_engine(builder: Any, network: Any, config: Any = None) -> Any:
    """Build and load an engine. The result is None if TensorRT cannot build the script's own network."""
    if (plan := build_plan(builder, network, config)) is None:
        return None
    if find_gpu() is None:
        return UnloadedEngine(plan)
    trt = owner(builder)
    engine = trt.Runtime(builder.logger).deserialize_cuda_engine(plan)
    if engine is None:
        raise ConversionError("the engine does not load.", "TensorRT's log, above, has the cause.")
    if parser_of(network) is not None:  # Before 8.6, an engine may reorder them.
        marked = [network.get_output(index).name for index in range(network.num_outputs)]
        if (found := [name for name in engine if name in marked]) != marked:
            raise ConversionError(
                f"this TensorRT gives the outputs as {found}, and the script counts on {marked}.",
                "Use TensorRT 8.6 or later, or read them by name with migrate.Engine.",
            )
    return engine


def build_plan(builder: Any, network: Any, config: Any = None) -> Any:
    """Return the serialised engine, with the settings that `configure` has noted on the builder and the config."""
    trt, config = owner(builder), builder.create_builder_config() if config is None else config
    settings = settings_of(builder, config)
    if "FP16" in _flags(trt, config):
        settings = settings.updated(Settings(fp16=True))
    if (parser := parser_of(network)) is None:
        return _build_own(builder, network, config, settings)
    if parser.error is not None:
        raise parser.error.with_traceback(None)
    if not parser.is_untouched(network):
        reason = "the script has changed the network"
    elif _choices(trt, config) != _choices(trt, builder.create_builder_config()):
        reason = "the script has a config of its own"
    elif machine().target != target_of(trt):
        reason = "the script uses another TensorRT than trt-migrate"
    else:
        result = build(parser.settle(settings).path, workspace=settings.workspace, plugins=parser.plugins)
        parser.announce(result)
        if result.engine_path is not None:
            return Plan(result.engine_path.read_bytes())
        reason = "the bundle is for another TensorRT"
    _log.warning("UffParser: the engine is not validated, since %s.", reason)
    _prepare(builder, network, config, parser, settings)
    return _build_own(builder, network, config, Settings(workspace=settings.workspace))


def _flags(trt: Any, config: Any) -> set[str]:
    return {name for name, flag in trt.BuilderFlag.__members__.items() if config.flags >> int(flag) & 1}


def _choices(trt: Any, config: Any) -> list[Any]:
    names = CHOICES + ["hardware_compatibility_level"] * (not target_of(trt).is_rtx)  # TensorRT-RTX logs an error.
    return [_flags(trt, config).difference(NO_CHOICE), *(getattr(config, name, None) for name in names)]


def _prepare(builder: Any, network: Any, config: Any, parser: UffParser, settings: Settings) -> None:
    """Give the script's config what the model needs. A network that is filled cannot take later settings."""
    trt, bundle = owner(builder), parser.parsed
    assert bundle is not None
    if not parser.request(settings).has_batches(bundle.report):
        raise InputError(
            f"the batch of {settings.batch} was set after the model was parsed.", "Move that line before parse()."
        )
    if settings.fp16 and bundle.report.precision == "fp32":
        _log.warning("UffParser: the model stays in fp32. For fp16, write UffParser(precision='fp16').")
    network.name = NETWORK_NAME
    ranged = [spec for spec in bundle.report.inputs if -1 in spec.shape]
    for index in profile_numbers(ranged) if ranged and not config.num_optimization_profiles else ():
        profile = builder.create_optimization_profile()
        for spec in ranged:
            profile.set_shape(spec.name, *map(trt.Dims, spec.profile(index)))
        config.add_optimization_profile(profile)
    if bundle.report.precision != "tf32":
        config.clear_flag(trt.BuilderFlag.TF32)
    if target_of(trt).is_weakly_typed:
        for name in {"fp16": ["FP16"], "int8": ["FP16", "INT8"]}.get(bundle.report.precision, ()):
            config.set_flag(getattr(trt.BuilderFlag, name))
    elif "FP16" in _flags(trt, config) and _is_strongly_typed(trt, network):
        config.clear_flag(trt.BuilderFlag.FP16)


def _is_strongly_typed(trt: Any, network: Any) -> bool:
    if not hasattr(trt.BuilderFlag, "FP16"):
        return True
    return not target_of(trt).is_weakly_typed and network.get_flag(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)


def _build_own(builder: Any, network: Any, config: Any, settings: Settings) -> Any:
    trt = owner(builder)
    if settings.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace)
    if settings.fp16 and _is_strongly_typed(trt, network):
        _log.warning("fp16 has no effect: this network keeps its model's types. `convert --precision fp16` sets them.")
    elif settings.fp16:
        config.set_flag(trt.BuilderFlag.FP16)
    return builder.build_serialized_network(network, config)
