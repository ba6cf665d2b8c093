"""Find the installed TensorRT: `tensorrt` where it has a GPU to build on, else `tensorrt-rtx`."""

import functools
import importlib
import importlib.util
import os
import sys
from typing import Any, List, NamedTuple, Optional, Sequence

from migrate.errors import ConversionError, InputError, first_line
from migrate.runtime.backends.interface import Backend
from migrate.runtime.backends.rtx import TensorRTRtx
from migrate.runtime.backends.tensorrt8 import TensorRT8
from migrate.runtime.backends.tensorrt10 import TensorRT10
from migrate.runtime.cuda import find_gpu
from migrate.system.processes import isolated
from migrate.targets import RTX, Target

CHOICE = "TRT_MIGRATE_LIBRARY"
"""Names `tensorrt`, `tensorrt-rtx`, or a backend of your own as module:Class."""
INSTALL = (
    "On a Jetson:  sudo apt install python3-libnvinfer",
    "On a server:  pip install tensorrt",
    "To build without a GPU:  pip install 'tensorrt-rtx<1.7'",
)


class Machine(NamedTuple):
    """What a process that has not loaded TensorRT may know of it."""

    library: str
    target: Target
    gpu: Optional[str]
    can_build: bool
    remarks: Sequence[str]


def plugin_libraries(given: Any) -> List[str]:
    """Return the absolute paths of one library or several."""
    paths = [given] if isinstance(given, (str, os.PathLike)) else given
    for path in (path for path in paths if not os.path.isfile(path)):
        raise InputError(f"the plugin library {path} does not exist.", "Check the path.")
    return [os.path.abspath(path) for path in paths]


def backend(plugins: Sequence[str] = ()) -> Backend:
    """Load TensorRT, CUDA and the plugin libraries into this process."""
    found = _load(os.environ.get(CHOICE, ""))
    found.load_plugins(plugins)
    return found


@functools.lru_cache(maxsize=None)
def _load(choice: str) -> Backend:
    if ":" in choice:
        own: Backend = getattr(importlib.import_module(choice.partition(":")[0]), choice.partition(":")[2])()
        return own
    gpu, problems = find_gpu(), []
    for name in [choice.replace("-", "_")] if choice else sorted(["tensorrt", "tensorrt_rtx"], reverse=gpu is None):
        was_imported = name in sys.modules
        try:
            module = importlib.import_module(name)
        except (ImportError, OSError) as error:
            problems.append(f"{name}: {first_line(error)}")
            continue
        if name == "tensorrt_rtx":
            return TensorRTRtx(module, gpu, was_imported)
        if hasattr(module, "Builder"):  # tensorrt-stubs alone imports as an empty package.
            is_old = Target.of_version(module.__version__).is_weakly_typed
            return TensorRT8(module, gpu) if is_old else TensorRT10(module, gpu)
    raise ConversionError("TensorRT is not installed.", *problems, *INSTALL)


def target_of(module: Any) -> Target:
    """Return the target of a TensorRT that the caller has imported, given any of its modules."""
    package = importlib.import_module(module.__name__.partition(".")[0])
    return RTX if "rtx" in package.__name__ else Target.of_version(package.__version__)


def machine() -> Machine:
    return isolated("starting", _describe)


def _describe() -> Machine:
    found = backend()
    gpu = found.gpu.name if found.gpu else None
    return Machine(found.library, found.target, gpu, bool(gpu or found.builds_without_gpu), found.remarks)


def installed_target() -> Target:
    """Return the target of the TensorRT that would build here. Only a choice between two costs a process."""
    classic = importlib.util.find_spec("tensorrt")
    if os.environ.get(CHOICE) or (classic is not None and classic.origin not in (None, "namespace")):
        return machine().target
    return RTX
