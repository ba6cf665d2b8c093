"""Which TensorRT a model is made for, and the JetPack releases that ship each."""

import re
from typing import NamedTuple, Tuple

from migrate.errors import ConversionError, InputError

OPSETS = {(8, 2): 13, (8, 4): 17, (8, 5): 17, (8, 6): 17, (10, 0): 20, (11, 0): 20}
"""The highest opset in each parser's own documentation. Versions after 10.0 are held to its rules."""
JETPACKS = {(4, 6, 1): (8, 2), (5, 0, 0): (8, 4), (5, 1, 0): (8, 5), (6, 0, 0): (8, 6), (6, 1, 0): (10, 0)}
"""The first release with each TensorRT."""
NEWEST_JETPACK = 7
OLD_WORKSPACE = 1 << 28
"""8.2 allows only 16 MiB unless it is told otherwise. This much fits on a Jetson Nano."""
CHOICES = "Use 8.2, 8.4, 8.5, 8.6, 10, 11 or rtx, or a JetPack release from 4.6.1 on, as in jetpack-5.1.2."


class Target(NamedTuple):
    version: Tuple[int, int]
    """Whose ONNX parser the model must suit."""
    is_rtx: bool = False

    @staticmethod
    def parse(name: str) -> "Target":
        typed = str(name).strip().lower()
        if re.fullmatch(r"((tensorrt|trt)[-_ ]?)?rtx", typed):
            return RTX
        match = re.fullmatch(r"(jetpack|jp|tensorrt|trt)?[-_ =]*v?(\d{1,4}(?:\.\d{1,4}){0,3})(?:\.x)?", typed)
        if match is None:
            raise InputError(f"{name!r} is no target.", CHOICES)
        numbers = tuple(map(int, match[2].split(".")))
        if match[1] in ("jetpack", "jp"):
            return _of_jetpack(name, numbers)
        version = (numbers[0], 0 if numbers[0] >= 10 or len(numbers) < 2 else numbers[1])
        if version not in OPSETS:
            hint = f"For the JetPack release, write jetpack-{match[2]}." if 4 <= numbers[0] <= NEWEST_JETPACK else ""
            raise InputError(f"TensorRT {match[2]} is no target.", hint, CHOICES)
        return Target(version)

    @staticmethod
    def of_version(installed: str) -> "Target":
        """Return the newest target that an installed `tensorrt` takes."""
        taken = [version for version in OPSETS if version <= tuple(map(int, installed.split(".")[:2]))]
        if not taken:
            raise ConversionError(f"TensorRT {installed} is too old.", "Upgrade to 8.2 (JetPack 4.6.1) or later.")
        return Target(max(taken))

    @property
    def name(self) -> str:
        major, minor = self.version
        return "rtx" if self.is_rtx else str(major) if major >= 10 else f"{major}.{minor}"

    @property
    def opset(self) -> int:
        return OPSETS[self.version]

    @property
    def is_weakly_typed(self) -> bool:
        return self.version < (10, 0)

    def __str__(self) -> str:
        return "TensorRT-RTX" if self.is_rtx else f"TensorRT {self.name}"


RTX = Target((10, 0), is_rtx=True)


def _of_jetpack(name: str, numbers: Tuple[int, ...]) -> Target:
    shipped = [version for first, version in JETPACKS.items() if first <= (*numbers, 0, 0)]
    if not shipped:
        raise InputError(
            f"{name!r} has a TensorRT before 8.2, which is no target.",
            "Every Nano, TX1, TX2 and Xavier can run JetPack 4.6.1 or later. Then pass  --target jetpack-4.6.1",
        )
    if numbers[0] > NEWEST_JETPACK:
        raise InputError(f"{name!r} is no release that this trt-migrate knows.", "Name its TensorRT version.")
    return Target(shipped[-1])
