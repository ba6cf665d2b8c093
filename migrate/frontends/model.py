"""What the pipeline needs of a model, whatever it was read from."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from migrate.errors import ConversionError, InputError, suggest
from migrate.options import ShapeRange
from migrate.validation.arrays import Tensors

if TYPE_CHECKING:
    from rewrites.ir.builder import Builder
    from rewrites.ir.values import Value

NEXT = "_next"


@dataclass
class Input:
    name: str
    """As the engine will call it."""
    tensor: str
    dtype: np.dtype[Any]
    declared: list[int] | None
    """-1 for an open dimension; None if even the rank is open."""
    given: ShapeRange | None = None
    pixel_range: tuple[float, float] | None = None
    """What black and white become, where the model says so."""

    @property
    def range(self) -> ShapeRange:
        assert self.given is not None, "shapes are decided before they are used"
        return self.given

    def declare(self, b: Builder) -> Value:
        prefix = f"input{len(b.inputs)}"
        shape = [f"{prefix}_dim{axis}" if size < 0 else size for axis, size in enumerate(self.range.open_shape)]
        return b.input(self.name, self.dtype, shape)


@dataclass
class Exported:
    builder: Builder
    outputs: dict[str, Value]
    find: Callable[[str], Value | None]
    """An inner tensor, by the name that `Model.earlier` gives."""
    detections: list[str] = field(default_factory=list)
    """The outputs that come out of a suppression."""


class RejectedError(Exception):
    """The reference cannot run on these inputs."""


@dataclass(frozen=True)
class State:
    """The inputs NAME of a model that take the output NAME_next of the call before.

    It is empty for a model whose assignments leave nothing to the next call, which the replay then shows.
    """

    first: Tensors
    replay: Callable[[Sequence[Tensors]], Iterator[Tensors]]
    """The outputs of consecutive calls of the model with its real variables, from their first values."""


class Reference(Protocol):
    name: str
    """As a verdict names it."""

    def run(self, feed: Tensors, inner: Sequence[str] = (), jitter: int | None = None) -> Tensors:
        """Compute the outputs and the `inner` tensors. A `jitter` seed first moves values by a rounding error."""


@runtime_checkable
class Responsive(Protocol):
    """A reference that can make inputs to which its model responds."""

    def strong_inputs(self) -> list[Tensors]: ...


@runtime_checkable
class Releasable(Protocol):
    def release(self) -> None:
        """Free the model's own copy of its weights. It can no longer be exported or run."""


class UnconvertedError(ConversionError):
    nodes: Sequence[Mapping[str, str]] = ()
    """Each node that stopped the export, with its op and the reason."""
    bad_shapes = False
    """The cause may be the shapes that the user gave, which the reference can tell."""
    builder: Builder | None = None
    """It holds the nodes that did convert."""

    def at(self, nodes: Sequence[Mapping[str, str]]) -> UnconvertedError:
        self.nodes = nodes
        return self


class Model(Protocol):
    origin: Mapping[str, str]
    """The source's name, format and hash, which `read` fills in."""
    inputs: list[Input]
    outputs: dict[str, str]
    """The engine's name for each output, and the model's."""
    pins: dict[str, np.ndarray]
    state: State | None
    """None for a model that assigns no variable."""

    def op_counts(self) -> dict[str, int]: ...

    def export(self, keep_names: bool = False) -> Exported:
        """Build the ONNX graph. With `keep_names`, every tensor of the original keeps its name in it."""

    def reference(self) -> Reference: ...

    def earlier(self, output: str) -> list[str]:
        """List tensors that may show a fault which the output hides, such as its logits. See `earlier.walk_back`."""


def engine_name(typed: str) -> str:
    return typed.strip().removesuffix(":0")


def no_such_tensor(name: str, known: Sequence[str]) -> InputError:
    # As trtexec and tf2onnx take a shape: NAME:1x3x8, NAME,3,8,8 and NAME[1,3,8].
    joined = re.fullmatch(r"(?:(.+?)[:,\[( ]+)?[\[(]?(-?\d+(?: *[x,] *-?\d+)+)[])]?", name.strip())
    if joined:
        hint = f"A shape follows the name and an equals sign:  --input {joined[1] or 'NAME'}={joined[2]}"
    else:
        hint = "Give each name a flag of its own." if "," in name else suggest(engine_name(name), known)
    return InputError(f"the model has no tensor {name!r}.", hint, "`trt-migrate inspect MODEL` lists the likely ones.")


def pinned_value(name: str, value: Any, dtype: np.dtype[Any], declared: Sequence[int] | None) -> np.ndarray:
    """Convert the value of --set to the tensor's type. A single number fills a tensor of fixed shape."""
    try:
        raw = np.asarray(value)
        with np.errstate(invalid="ignore"):
            array = raw.astype(dtype)
        fits = dtype.kind == "O" or (raw.dtype.kind in "biuf" and (dtype.kind == "f" or np.array_equal(raw, array)))
    except (ValueError, TypeError, OverflowError):
        fits = False
    if not fits:
        raise InputError(
            f"{value!r} is no value for {name!r}, which is {dtype}.", f"Give --set {name} a value of that type."
        )
    if declared is None or (
        array.ndim == len(declared) and all(d in (-1, s) for d, s in zip(declared, array.shape, strict=True))
    ):
        return array
    if array.ndim == 0 and -1 not in declared:
        return np.full(declared, array)
    if not declared and array.size == 1:
        return array.reshape(())
    raise InputError(
        f"the value for {name!r} has shape {list(array.shape)}, and the model declares {list(declared)}.",
        "Give --set a nested list of that shape, or feed the tensor with --input.",
    )


def jittered(array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Move floats by about the error of a long float32 sum. Whole numbers stay: they may be sizes or indices."""
    if array.dtype.kind != "f":
        return array
    step = 1e-3 if array.dtype == np.float16 else 1e-6
    moved = array * (1 + step * (2 * rng.random(array.shape, np.float32) - 1))
    return np.where(array == np.round(array), array, moved).astype(array.dtype)


def check_distinct(inputs: Sequence[Input], outputs: Mapping[str, str], pinned: Sequence[str]) -> None:
    tensors = [*(spec.tensor for spec in inputs), *pinned]
    for tensor in {tensor for tensor in tensors if tensors.count(tensor) > 1}:
        raise InputError(f"{tensor!r} is given more than once with --input or --set.", "Give it once.")
    for spec in inputs:
        if spec.name in outputs:
            raise InputError(f"{spec.name!r} is both an input and an output.", "Name an output that comes after it.")
    if not inputs:
        raise InputError(
            "the outputs depend on no input.", "Name other tensors with --input or --output, or pin fewer."
        )
