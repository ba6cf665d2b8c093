"""What the runtime needs of a backend."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Callable, Dict, List, Mapping, NamedTuple, Optional, Sequence, Set, Tuple

import numpy as np

from migrate.bundle.report import TensorSpec
from migrate.errors import ConversionError
from migrate.runtime.cuda import Gpu
from migrate.targets import Target

Shape = Tuple[int, ...]
Profile = Dict[str, Tuple[Shape, Shape]]
"""The smallest and the largest shape of each input."""


class BuildRequest(NamedTuple):
    model: Path
    inputs: Sequence[TensorSpec]
    tf32: bool = False
    workspace: Optional[int] = None
    marked: Sequence[str] = ()
    """Inner tensors that become outputs too."""
    timings: Sequence[Path] = ()
    """Timing caches to read. The first is written too."""
    quick: bool = False
    """Take kernels that work, and spend no time on finding the fastest."""


class UffRequest(NamedTuple):
    content: bytes
    inputs: Mapping[str, Shape]
    """The shapes have no batch axis."""
    order: str
    outputs: Sequence[str]
    largest_batch: int
    fp16: bool = False
    workspace: Optional[int] = None


class Context(ABC):
    """A loaded engine. It owns no memory but its weights."""

    inputs: List[str]
    outputs: List[str]
    dtypes: Dict[str, np.dtype]
    on_host: Set[str]
    profiles: List[Profile]
    scratch_size: int

    @abstractmethod
    def resize(self, profile: int, shapes: Mapping[str, Shape], scratch: int, stream: int) -> Dict[str, Shape]:
        """Set the inputs' shapes and the scratch memory's address, and return the outputs' shapes."""

    @abstractmethod
    def enqueue(self, addresses: Mapping[str, int], stream: int) -> bool:
        """Start one inference, and return whether that worked."""

    def can_record(self, stream: int) -> bool:
        """Return False if an inference is known not to fit into a CUDA graph."""
        return not self.on_host

    @abstractmethod
    def report_layers(self, report: Callable[[str, float], None]) -> None:
        """From now on, call `report` with the name and the milliseconds of each layer that runs."""

    @abstractmethod
    def close(self) -> None: ...


class Backend(ABC):
    library: str
    """The package and its version."""
    target: Target
    builds_without_gpu = False
    has_uff_parser = False
    remarks: Sequence[str] = ()
    """What users must know to load its fp32 and fp16 engines in their own code."""

    def __init__(self, gpu: Optional[Gpu]) -> None:
        self.gpu = gpu
        self.errors: List[str] = []
        """The library's latest complaints."""

    def require_gpu(self) -> Gpu:
        if self.gpu is None:
            raise ConversionError("there is no GPU here to run an engine on.", "`trt-migrate doctor` says why.")
        return self.gpu

    @abstractmethod
    def build(self, request: BuildRequest) -> bytes: ...

    @abstractmethod
    def load(self, plan: bytes) -> Context: ...

    def build_uff(self, request: UffRequest) -> bytes:
        """Build the engine that the UFF parser makes of a file. `load` takes it like any other."""
        raise ConversionError(f"{self.library} has no UFF parser.")

    def load_plugins(self, libraries: Sequence[str]) -> None:
        if libraries:
            raise ConversionError(f"{self.library} has no plugins.", "Install the `tensorrt` package.")

    def plugin_names(self) -> Set[str]:
        """Return the names of the plugins that are registered."""
        return set()


def plain_shape(dims: Any) -> Shape:
    try:
        return tuple(int(dims[axis]) for axis in range(len(dims)))
    except ValueError:  # TensorRT's way to say "invalid" is a negative length.
        return (-1,)
