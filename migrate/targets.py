"""The TensorRT versions that can be named as a target, and the JetPack releases that ship them."""

from __future__ import annotations

import re
from dataclasses import dataclass

from migrate.errors import InputError

OPSETS = {(8, 2): 13, (8, 4): 17, (8, 5): 17, (8, 6): 17, (10, 0): 20, (11, 0): 20}
"""The highest opset in each parser's own documentation. Versions after 10.0 are held to its rules."""
JETPACKS = {(4, 6, 1): (8, 2), (5, 0, 0): (8, 4), (5, 1, 0): (8, 5), (6, 0, 0): (8, 6), (6, 1, 0): (10, 0)}
"""The first release with each TensorRT."""
NEWEST_JETPACK = 7
CHOICES = "Use 8.2, 8.4, 8.5, 8.6, 10 or 11, or a JetPack release from 4.6.1 on, as in jetpack-5.1.2."


@dataclass(frozen=True)
class Target:
    version: tuple[int, int]

    @classmethod
    def parse(cls, name: str) -> Target:
        pattern = r"(jetpack|jp|tensorrt|trt)?[-_ =]*v?(\d{1,4}(?:\.\d{1,4}){0,3})(?:\.x)?"
        if (match := re.fullmatch(pattern, str(name).strip().lower())) is None:
            raise InputError(f"{name!r} is no target.", CHOICES)
        numbers = tuple(map(int, match[2].split(".")))
        if match[1] in ("jetpack", "jp"):
            return cls._of_jetpack(name, numbers)
        version = (numbers[0], 0 if numbers[0] >= 10 or len(numbers) < 2 else numbers[1])
        if version not in OPSETS:
            hint = f"For the JetPack release, write jetpack-{match[2]}." if 4 <= numbers[0] <= NEWEST_JETPACK else ""
            raise InputError(f"TensorRT {match[2]} is no target.", hint, CHOICES)
        return cls(version)

    @classmethod
    def _of_jetpack(cls, name: str, numbers: tuple[int, ...]) -> Target:
        shipped = [version for first, version in JETPACKS.items() if first <= (*numbers, 0, 0)]
        if not shipped:
            raise InputError(
                f"{name!r} has a TensorRT before 8.2, which is no target.",
                "Every Nano, TX1, TX2 and Xavier can run JetPack 4.6.1 or later. Then pass  --target jetpack-4.6.1",
            )
        if numbers[0] > NEWEST_JETPACK:
            raise InputError(f"{name!r} is no release that this trt-migrate knows.", "Name its TensorRT version.")
        return cls(shipped[-1])

    @property
    def name(self) -> str:
        return str(self.version[0]) if self.version[0] >= 10 else ".".join(map(str, self.version))

    @property
    def opset(self) -> int:
        return OPSETS[self.version]

    def __str__(self) -> str:
        return f"TensorRT {self.name}"
