"""Write a variant as a delta. Its weights are found in the base by their values, however a rewrite has moved them."""

from __future__ import annotations

import itertools
import json
import zipfile
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from migrate.bundle.delta import FORMAT_VERSION, INDEX, OWN, STORED

Piece = bytes | np.ndarray
SMALLEST, SMALLEST_STORED = 256, 1 << 16
"""Bytes. Compressing large weights takes long and gains little, unless many are zero."""
MOST_AXES, MOST_GATHERED, PROBES = 6, 1 << 25, 32


class Weight(NamedTuple):
    offset: int
    bits: np.ndarray

    @property
    def place(self) -> list[int]:
        return [self.offset, self.bits.nbytes]


def write_whole(path: Path, pieces: Iterable[Piece]) -> list[Weight]:
    weights = []
    with path.open("wb") as file:
        for piece in pieces:
            if (bits := _bits(piece)) is not None:
                weights.append(Weight(file.tell(), bits))
            file.write(_bytes(piece))
    return weights


class Base:
    """The variant whose file is whole."""

    def __init__(self, name: str, weights: list[Weight]) -> None:
        self.name, self.weights = name, weights

    def write_delta(self, path: Path, pieces: Iterable[Piece]) -> None:
        listed: list[Any] = []
        stored = []
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            with archive.open(OWN, "w", force_zip64=True) as own:
                for piece in pieces:
                    entry, parts = self._encoded(piece)
                    for part in parts:
                        own.write(_bytes(part))
                    stored += [piece] if "stored" in entry else []
                    if listed and all(isinstance(e, list) and e[0] is None for e in (entry, listed[-1])):
                        entry[1] += listed.pop()[1]
                    listed.append(entry)
            with archive.open(zipfile.ZipInfo(STORED), "w", force_zip64=True) as member:
                for piece in stored:
                    member.write(_bytes(piece))
            with archive.open(INDEX, "w") as index:
                index.write(
                    json.dumps({"format_version": FORMAT_VERSION, "base": self.name, "pieces": listed}).encode()
                )

    def _encoded(self, piece: Piece) -> tuple[Any, list[Piece]]:
        """Return a piece's entry in the index, and what it adds to the member "own"."""
        if (bits := _bits(piece)) is not None:
            for weight in self._by_content.get(_content(bits), ()):
                if (entry := _transposed(weight, bits)) is not None:
                    return entry, []
            if (gathered := self._gathered(bits)) is not None:
                return gathered
            if bits.nbytes >= SMALLEST_STORED and np.count_nonzero(bits) > 0.8 * bits.size:
                return {"stored": bits.nbytes}, []
        return [None, len(piece) if isinstance(piece, bytes) else piece.nbytes], [piece]

    @cached_property
    def _by_content(self) -> dict[Hashable, list[Weight]]:
        found = defaultdict(list)
        for weight in self.weights:
            found[_content(weight.bits)].append(weight)
        return found

    @cached_property
    def _probed(self) -> tuple[list[Weight], np.ndarray]:
        """List the weights of four bytes, with a few values of each. Shorter values repeat too often."""
        wide = [weight for weight in self.weights if weight.bits.itemsize == 4]
        return wide, np.array([weight.bits.flat[_places(weight.bits.size)] for weight in wide], np.uint32)

    def _gathered(self, bits: np.ndarray) -> tuple[Any, list[Piece]] | None:
        if bits.itemsize != 4 or bits.size > MOST_GATHERED or not self._probed[0]:
            return None
        (wide, probes), present = self._probed, np.sort(bits, axis=None)
        is_present = (present.take(present.searchsorted(probes), mode="clip") == probes) & (probes != 0)
        shares = is_present.sum(1) / np.maximum(np.count_nonzero(probes, 1), 1)
        sources = list(
            _within_reach(bits.size, (wide[i] for i in np.argsort(-shares, kind="stable") if shares[i] > 0.2))
        )
        if not sources:
            return None
        words, pool = bits.ravel(), np.concatenate([weight.bits.ravel() for weight in sources])
        (known, origins), (wanted, order) = _sorted(pool), _sorted(words)
        places = np.empty(words.size, "<i4")
        places[order] = origins.take(known.searchsorted(wanted), mode="clip")
        is_found = (pool[places] == words) & (words != 0)
        if 2 * np.count_nonzero(is_found) < np.count_nonzero(words):
            return None
        steps = np.diff(places[is_found], prepend=0).astype("<i4")
        entry = {"gathered": [weight.place for weight in sources], "count": words.size}
        return entry, [np.packbits(is_found), steps, words[~is_found]]


def _within_reach(size: int, likely: Iterable[Weight]) -> Iterator[Weight]:
    """Yield the first weights, up to a few times `size`. Quantised layers all have the same values."""
    room = min(8 * size, MOST_GATHERED)
    for weight in likely:
        if weight.bits.size <= room:
            room -= weight.bits.size
            yield weight


def _transposed(weight: Weight, bits: np.ndarray) -> Any:
    """Return the entry for an array that is the weight with its axes in some order, or None."""
    source, places = weight.bits.squeeze(), _places(bits.size)
    wanted = bits.flat[places]
    orders = itertools.permutations(range(source.ndim))
    for axes in orders if source.ndim <= MOST_AXES else [next(orders)]:
        moved = source.transpose(axes)
        if np.array_equal(moved.flat[places], wanted) and np.array_equal(moved, bits.reshape(moved.shape)):
            if list(axes) == sorted(axes):
                return weight.place
            return {"transposed": weight.place, "dtype": source.dtype.str, "shape": source.shape, "axes": axes}
    return None


def _sorted(words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the words in order, and where each stood. This is several times as fast as a stable argsort."""
    keys = words.astype(np.uint64) << 32 | np.arange(words.size, dtype=np.uint64)
    keys.sort()
    return (keys >> 32).astype(np.uint32), keys.astype(np.uint32)


def _places(size: int) -> np.ndarray:
    """Spread places over an array, by the golden ratio, so that they do not fall in step with its axes."""
    return (np.arange(1, PROBES + 1) * 0.6180339887 % 1 * size).astype(np.intp)


def _content(bits: np.ndarray) -> Hashable:
    """Return what is equal for arrays with the same elements in any order."""
    return bits.itemsize, bits.size, int(bits.sum(dtype=bits.dtype))


def _bits(piece: Piece) -> np.ndarray | None:
    """View a weight as integers, which tell -0 from 0 and find NaN equal to itself."""
    return None if isinstance(piece, bytes) or piece.nbytes < SMALLEST else piece.view(f"u{piece.itemsize}")


def _bytes(piece: Piece) -> bytes | memoryview:
    return piece if isinstance(piece, bytes) else piece.ravel().view(np.uint8).data
