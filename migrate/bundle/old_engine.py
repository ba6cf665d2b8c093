"""What `validate --against` finds. It is returned and printed, and never stored in the bundle."""

from typing import Mapping, NamedTuple, Sequence

from migrate.bundle.report import TensorSpec
from migrate.validation.arrays import Comparison


class OldEngine(NamedTuple):
    """The engine that TensorRT's UFF parser builds from a file, run on a bundle's samples."""

    file: str
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    """These are its bindings, which have no batch axis."""
    order: str
    """The inputs were registered as "NCHW" or "NHWC"."""
    comparisons: Sequence[Comparison]
    """They set its values in fp32 against the reference's."""
    precision: str
    """It is timed in fp16 if the new engine has a reduced precision, else in fp32."""
    latency_ms: Mapping[str, float]
    agrees: bool = False
    lines: Sequence[str] = ()
    """They set its bindings, values and latency beside the new engine's."""
    verdict: str = ""
    """It says whether the user's results will change."""
