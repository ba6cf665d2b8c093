"""The weights of a .keras file, under the paths at which today's Keras looks for them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import h5py

OLD_LAYERS = "_layer_checkpoint_dependencies"
"""Where Keras 2.13 and 2.14 keep a model's layers. 2.13 counts those with weights twice: dense, dense_2, dense_4."""


def write_renamed(weights: Path | IO[bytes], target: Path) -> bool:
    """Write a copy of an HDF5 file if any of its paths is an old one. Return whether one is."""
    with h5py.File(weights, "r") as old:
        names: list[str] = []
        old.visit(names.append)
        paths = _present_paths(names)
        if paths == names:
            return False
        with h5py.File(target, "w") as new:
            for name, path in zip(names, paths, strict=True):
                if isinstance(old[name], h5py.Dataset):
                    new.copy(old[name], path)
                else:
                    new.require_group(path)
    return True


def _present_paths(names: Sequence[str]) -> list[str]:
    paths = [tuple(re.split(r"[/\\]", name)) for name in names]  # On Windows, Keras 2 joins them with backslashes.
    counts = defaultdict[tuple[str, ...], set[int]](set)
    layers = {path[: i + 1] for path in paths for i in range(1, len(path)) if path[i - 1] == OLD_LAYERS}
    for *model, layer in layers:
        kind, count = _numbered(layer)
        counts[(*model, kind)].add(count)

    def present(path: tuple[str, ...]) -> str:
        if path not in layers:
            return "layers" if path[-1] == OLD_LAYERS else path[-1]
        kind, count = _numbered(path[-1])
        place = sorted(counts[(*path[:-1], kind)]).index(count)
        return f"{kind}_{place}" if place else kind

    return ["/".join(present(path[: i + 1]) for i in range(len(path))) for path in paths]


def _numbered(layer: str) -> tuple[str, int]:
    kind, _, count = layer.rpartition("_")
    return (kind, int(count)) if kind and count.isdecimal() else (layer, 0)
