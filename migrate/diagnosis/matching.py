"""Pair the tensors of the final ONNX graph with those of the original, and store what they should hold.

Each ONNX node keeps the name of the node that it was made for, but rewrites reorder its axes and fold the nodes after
it into it. So names give the candidates, and values choose among them.
"""

from __future__ import annotations

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from migrate.bundle import ownership
from migrate.bundle.folder import ONNX, Bundle
from migrate.diagnosis import network, stored
from migrate.diagnosis.network import Network
from migrate.diagnosis.original import Original
from migrate.diagnosis.search import is_close
from migrate.diagnosis.stored import Anchor, Stored
from migrate.errors import MigrateError
from migrate.events import Log
from migrate.options import Options
from migrate.validation.arrays import Tensors, compare_arrays, errors
from migrate.validation.compare import Sample
from migrate.validation.cpu import CpuSession

MOST_BYTES = 1 << 30
"""The most that is stored for all samples together."""
MOST_VALUES = 1 << 26
"""The most inner values that are held for one sample. A model that has more is watched at fewer tensors."""
MOST_FOLDED, MOST_COMPARED = 12, 20_000
COPYING_OPS = ("Transpose", "Cast", "Identity")


def store_after_mismatch(source: Any, options: Options, bundle: Bundle, log: Log) -> None:
    """Give the record of a failed conversion what `diagnose` needs. The mismatch matters more than a failure here."""
    if bundle.onnx_path.is_file() and bundle.report.samples:
        with suppress(MigrateError, OSError, MemoryError), log.stage("store"):
            store(Original(source, options, bundle.report), bundle, Network.load(bundle.onnx_path), log)


def store(original: Original, bundle: Bundle, net: Network, log: Log, first: str | None = None) -> Stored:
    """Store the original's inner values for as many samples as fit, beginning with the one named `first`."""
    report, result, size = bundle.report, Stored(net.fingerprint(), original.origins), 0
    samples = dict(zip(report.samples, bundle.samples(), strict=True))
    with stored.replacing(bundle.path / stored.FOLDER, ownership.of_reference) as folder:
        matcher = _Matcher(original, net, bundle, folder)
        surveys = matcher.survey(samples)
        for name in sorted(samples, key=lambda n: (n != first, not surveys[n].failing, sum(surveys[n].sizes.values()))):
            failing, sizes = surveys[name]
            watched = matcher.choose_watched(sizes)
            if result.anchors and size + 8 * sum(watched.values()) > MOST_BYTES:  # A value has up to 8 bytes.
                log.warn(f"Inner values are stored for {len(result.anchors)} of {len(samples)} samples, for size.")
                break
            if len(watched) < len(sizes):
                log.warn("For size, only some inner tensors are stored, so a diagnosis may name a run of nodes.")
            result.anchors[name], values = matcher.match(samples[name], failing, watched)
            np.savez(folder / Path(name).name, *values.values(), allow_pickle=False)
            size += sum(array.nbytes for array in values.values())
            del values
        result.write_index(folder)
    return result


class _Survey(NamedTuple):
    failing: list[str]
    sizes: dict[str, int]
    """How many values each inner tensor has."""


class _Matcher:
    def __init__(self, original: Original, net: Network, bundle: Bundle, scratch: Path) -> None:
        self.original, self.net, self.criteria = original, net, bundle.report.criteria
        self.readers = defaultdict(list)
        for tensor, names in net.reads.items():
            for name in names:
                self.readers[name].append(tensor)
        self.candidates = self._candidates()
        self._ends = dict.fromkeys([*net.outputs, *bundle.report.probes])
        self._scratch, self._types = scratch, dict[str, str]()
        self._wide = net.widened() if net.uses_half else net

    def _open(self, model: onnx.ModelProto) -> CpuSession:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            network.save(model, Path(folder, ONNX))
            return CpuSession(Path(folder, ONNX))

    def _run(self, net: Network, tensors: Iterable[str], sample: Sample) -> Tensors:
        return self._open(net.cut({**self._ends, **dict.fromkeys(tensors)}, {})).run(sample.inputs)

    def _candidates(self) -> dict[str, list[str]]:
        """List for each ONNX tensor the outputs of its own node, then those of nodes that may be folded into it."""
        origins, labels = self.original.origins, self.original.labels
        by_label, children = defaultdict(list), defaultdict(list)
        for name, origin in origins.items():
            by_label[labels[name]].append(name)
            for parent in origin.parents or [""]:
                children[parent].append(name)
        present = {self.net.label(t) for t, node in self.net.producers.items() if node.op_type not in COPYING_OPS}
        found = {}
        for label, own in by_label.items():
            siblings = (other for name in own for parent in origins[name].parents or [""] for other in children[parent])
            names = [*own, *(t for t in siblings if labels[t] not in present and origins[t].op == origins[own[0]].op)]
            for name in names:
                folded = [c for c in children[name] if labels[c] not in present and c not in names]
                names += folded[: max(MOST_FOLDED - len(names), 0)]
            found[label] = names
        return {t: found[label] for t in self.net.producers if (label := self.net.label(t)) in found}

    def survey(self, samples: Mapping[str, Sample]) -> dict[str, _Survey]:
        """Run each sample without keeping its inner tensors."""
        model, shapes = self._wide.with_shapes(self._ends, list(self.candidates))
        session, found = self._open(model), {}
        for name, sample in samples.items():
            got = session.run(sample.inputs)
            sizes = {tensor: int(got.pop(shapes[tensor]).prod()) for tensor in self.candidates}
            results = self.criteria.compare("onnx", got, sample.expected)
            found[name] = _Survey([comparison.output for comparison in results if not comparison.passed], sizes)
        return found

    def choose_watched(self, sizes: dict[str, int]) -> dict[str, int]:
        """Choose the tensors to watch: all if they fit, or else the smallest and an even share of the others."""
        if sum(sizes.values()) <= MOST_VALUES:
            return sizes
        useful = [t for t in sizes if sizes[t] <= MOST_VALUES // 2 and self._is_result(t, self.candidates[t][0])]
        chosen, left = set(), MOST_VALUES
        for tensor in sorted(useful, key=sizes.__getitem__):
            if left - sizes[tensor] >= MOST_VALUES * 3 // 4:
                chosen.add(tensor)
                left -= sizes[tensor]
        others = [tensor for tensor in useful if tensor not in chosen]
        share, credit = left / max(sum(sizes[tensor] for tensor in others), 1), 0.0
        for tensor in others:
            credit += share * sizes[tensor]
            if credit >= sizes[tensor]:
                chosen.add(tensor)
                credit -= sizes[tensor]
        return {tensor: size for tensor, size in sizes.items() if tensor in chosen}

    def _pairs(self, sample: Sample, watched: dict[str, int], got: Tensors) -> Iterator[tuple[str, str, np.ndarray]]:
        """Yield each tensor with its nearest origin. A tensor has several to try, so they are computed in groups."""
        groups: list[list[str]] = [[]]
        held: dict[str, int] = {}
        for tensor, size in watched.items():
            wanted = dict.fromkeys(self.candidates[tensor], size)
            if held and sum((held | wanted).values()) > 2 * MOST_VALUES:
                groups.append([])
                held = {}
            groups[-1].append(tensor)
            held |= wanted
        for group in groups:
            inner = self.original.inner(sample, {name for tensor in group for name in self.candidates[tensor]})
            for name, array in inner.items():
                origin, finite = self.original.origins[name], np.isfinite(array)
                ends = (float(extreme(array, where=finite, initial=0)) for extreme in (np.min, np.max))
                origin.peak = max(origin.peak, *map(abs, ends))
            for tensor in group:
                if best := _nearest(got[tensor], {n: inner[n] for n in self.candidates[tensor] if n in inner}):
                    yield tensor, *best
            del inner

    def match(self, sample: Sample, failing: list[str], watched: dict[str, int]) -> tuple[dict[str, Anchor], Tensors]:
        """Return the anchors and their values: the tensors that agree, and those whose error reaches an output."""
        if self._wide is not self.net and watched.keys() - self._types.keys():
            self._types |= {name: array.dtype.name for name, array in self._run(self.net, watched, sample).items()}
        got = self._run(self._wide, watched, sample)
        self._types = {name: array.dtype.name for name, array in got.items()} | self._types
        pairs, close = {}, set()
        for tensor, origin_name, want in self._pairs(sample, watched, got):
            result = compare_arrays("", tensor, got.pop(tensor), want, self.criteria.tolerance)
            if is_close(result, self.criteria.tolerance):
                close.add(tensor)
            pairs[tensor] = origin_name, want, result.passed
        suspects = self.net.upstream(failing, close)
        chosen: dict[str, tuple[str, np.ndarray]] = {}
        for tensor, (origin_name, want, passed) in pairs.items():
            if passed or (tensor in suspects and self._is_result(tensor, origin_name)):
                chosen.setdefault(origin_name, (tensor, want))
        anchors = {tensor: Anchor(name, self._types[tensor]) for name, (tensor, _) in chosen.items()}
        return anchors, {tensor: np.asarray(want, order="C") for tensor, want in chosen.values()}

    def _is_result(self, tensor: str, origin: str) -> bool:
        """Return whether the tensor is its original node's result, and not an intermediate value."""
        op, label = self.net.producers[tensor].op_type, self.net.label(tensor)
        if op in COPYING_OPS and op != self.original.origins[origin].op and tensor not in self.net.outputs:
            return False
        pending = [tensor]
        for name in pending:
            for reader in self.readers[name]:
                if self.net.producers[reader].op_type in COPYING_OPS:
                    pending.append(reader)
                elif self.net.label(reader) != label:
                    return True
        return any(name in self.net.outputs or not self.readers[name] for name in pending)


def _nearest(got: np.ndarray, candidates: Mapping[str, np.ndarray]) -> tuple[str, np.ndarray] | None:
    """Return the candidate, with its axes reordered, that is most like `got`. The first wins a tie."""
    step = got.size // MOST_COMPARED * 2 + 1
    some = np.asarray(got.flat[::step])

    def distance(pair: tuple[str, np.ndarray]) -> float:
        return float(np.minimum(errors(some, np.asarray(pair[1].flat[::step])), 1e30).sum())

    alike = {name: a for name, a in candidates.items() if got.size and (a.dtype.kind == "f") == (got.dtype.kind == "f")}
    return min(((n, view) for n, a in alike.items() for view in _views(a, got.shape)), key=distance, default=None)


def _views(array: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Yield the array in this shape: as it is, with its channels moved, or in the only order that fits."""
    squeezed, wanted = array.squeeze(), tuple(size for size in shape if size != 1)
    if sorted(squeezed.shape) != sorted(wanted):
        return
    axes = list(range(squeezed.ndim))
    usual = [axes]
    for place in (0, 1)[: max(squeezed.ndim - 1, 0)]:
        usual += [[*axes[:place], axes[-1], *axes[place:-1]], [*axes[:place], *axes[place + 1 :], place]]

    def fits(order: Any) -> bool:
        return tuple(squeezed.shape[axis] for axis in order) == wanted

    others = itertools.islice(filter(fits, itertools.permutations(axes)), 6)
    for order in list(filter(fits, usual)) or others:
        yield np.expand_dims(squeezed.transpose(order), [axis for axis, size in enumerate(shape) if size == 1])
