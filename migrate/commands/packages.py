"""Which TensorRT package suits a card and its driver."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from migrate.runtime.cuda import Gpu

JETSONS = ((5, 3), (6, 2), (7, 2), (8, 7), (11, 0))
"""The compute capabilities of the Nano and TX1, the TX2, Xavier, Orin and Thor."""
RTX_CARDS = ((7, 5), (8, 6), (8, 9), (12, 0), (12, 1))


class Card(NamedTuple):
    name: str
    capability: tuple[int, ...]
    cuda: tuple[int, int]
    """The newest CUDA that the driver runs."""
    driver_version: str = ""

    @classmethod
    def of(cls, gpu: Gpu) -> Card:
        found = None
        with suppress(OSError):
            found = re.search(r" (\d{2,}\.[\d.]+) ", Path("/proc/driver/nvidia/version").read_text())
        return cls(gpu.name, gpu.capability, gpu.cuda_version, found[1] if found else "")

    @property
    def driver(self) -> str:
        return f"{self.driver_version} for CUDA {self.cuda[0]}.{self.cuda[1]}".removeprefix(" ")


def advice(card: Card) -> list[str]:
    if card.capability in JETSONS:
        return ["A Jetson takes only its JetPack's TensorRT:  sudo apt install python3-libnvinfer"]
    build = f"cu{min(max(card.cuda[0], 11), 13)}"
    if card.capability < (7, 0):
        lines = ["TensorRT 10 and later do not support this card:  pip install 'tensorrt<9'"]
    elif card.capability < (7, 5):
        lines = [f"TensorRT supports this card up to 10.4:  pip install 'tensorrt-{min(build, 'cu12')}<10.5'"]
    else:
        lines = [f"TensorRT supports this card. For this driver:  pip install tensorrt-{build}"]
    if card.capability < (7, 5) or card.cuda < (12, 0):
        return [*lines, "TensorRT-RTX needs compute capability 7.5 and a driver for CUDA 12."]
    support = "supports this card" if card.capability in RTX_CARDS else "does not list this card"
    default = "" if build == "cu13" else " Its default package needs driver 580."
    return [*lines, f"TensorRT-RTX {support}.{default} For this driver:  pip install 'tensorrt-rtx-{build}<1.7'"]
