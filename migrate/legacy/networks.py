"""The settings that an old script put on its builder, and which builder a network belongs to."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from migrate.legacy.library import owner
from migrate.runtime.backends.installed import target_of


@dataclass(frozen=True)
class Settings:
    """None stands for what the script has not set."""

    batch: int | None = None
    fp16: bool | None = None
    workspace: int | None = None

    def updated(self, other: Settings) -> Settings:
        return replace(self, **{name: value for name, value in vars(other).items() if value is not None})


_settings: WeakKeyDictionary[Any, Settings] = WeakKeyDictionary()
_builders: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def create_network(builder: Any) -> Any:
    """Return a network for `UffParser`: it has a batch axis and, from TensorRT 10 on, keeps the model's types."""
    flags = (trt := owner(builder)).NetworkDefinitionCreationFlag
    flag = flags.EXPLICIT_BATCH if target_of(trt).is_weakly_typed else flags.STRONGLY_TYPED
    _builders[network := builder.create_network(1 << int(flag))] = builder
    return network


def configure(holder: Any, *, batch: int | None = None, fp16: bool | None = None, workspace: int | None = None) -> None:
    """Note the largest batch, fp16 or the workspace's bytes on a builder or its config.

    `UffParser`, `build_plan` and `build_engine` obey them. A config also takes those that TensorRT still has.
    """
    trt = owner(holder)
    if isinstance(holder, trt.IBuilderConfig):
        if workspace is not None:
            holder.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
        if fp16 and hasattr(trt.BuilderFlag, "FP16"):
            holder.set_flag(trt.BuilderFlag.FP16)
    _settings[holder] = settings_of(holder).updated(Settings(batch, fp16, workspace))


def settings_of(*holders: Any) -> Settings:
    """Combine the settings of builders, of their networks and of configs. The last one wins."""
    found = Settings()
    for holder in (holder for holder in holders if holder is not None):
        found = found.updated(_settings.get(_builders.get(holder, holder), Settings()))
    return found
