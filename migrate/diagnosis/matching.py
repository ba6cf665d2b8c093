"""Pair the tensors of the final ONNX graph with those of the original, and store what they should hold.

Each ONNX node keeps the name of the node that it was made for, but rewrites reorder its axes and fold the nodes after
it into it. So names give the candidates, and values choose among them.
"""

from __future__ import annotations

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from migrate.bundle import ONNX, Bundle, Sample
from migrate.compare import Tensors, compare_arrays, errors
from migrate.diagnosis import network, stored
from migrate.diagnosis.network import Network
from migrate.diagnosis.original import Original
from migrate.diagnosis.search import ends_of, is_close
from migrate.diagnosis.stored import Anchor, Stored
from migrate.errors import MigrateError
from migrate.options import Options
from migrate.report.journal import Journal
from migrate.target.cpu import CpuSession

MOST_BYTES = 1 << 30
"""Samples are stored until their inner values pass this size."""
MOST_FOLDED, MOST_COMPARED = 12, 20_000
MOVES = ("Transpose", "Cast", "Identity")


def store_after_mismatch(source: Any, options: Options, bundle: Bundle, journal: Journal) -> None:
    """Give the record of a failed conversion what `diagnose` needs. The mismatch matters more than a failure here."""
    if bundle.onnx_path.is_file() and bundle.report.samples:
        with suppress(MigrateError, OSError, MemoryError), journal.stage("store"):
            store(Original(source, options, bundle.report), bundle, Network.load(bundle.onnx_path), journal)


def store(original: Original, bundle: Bundle, net: Network, journal: Journal, first: str | None = None) -> Stored:
    """`first` names a sample that must be among the stored ones."""
    report, result, size = bundle.report, Stored(net.fingerprint(), original.origins), 0
    samples = dict(zip(report.samples, bundle.samples(), strict=True))
    with stored.replacing(bundle.path / stored.FOLDER) as folder:
        matcher = _Matcher(original, net, bundle, folder)
        failing = {name: matcher.failing_ends(sample) for name, sample in samples.items()}
        for name in sorted(samples, key=lambda name: (name != first, not failing[name])):
            if size > MOST_BYTES:
                journal.warn(f"Inner values are stored for {len(result.anchors)} of {len(samples)} samples, for size.")
                break
            result.anchors[name], values = matcher.match(samples[name], failing[name])
            np.savez(folder / Path(name).name, *values.values(), allow_pickle=False)
            size += sum(array.nbytes for array in values.values())
        result.write_index(folder)
    return result


class _Matcher:
    def __init__(self, original: Original, net: Network, bundle: Bundle, scratch: Path) -> None:
        self.original, self.net, self.criteria = original, net, bundle.report.criteria
        self.readers = defaultdict(list)
        for tensor, names in net.reads.items():
            for name in names:
                self.readers[name].append(tensor)
        self.candidates = self._candidates()
        self._watched = dict.fromkeys([*net.outputs, *bundle.report.probes, *self.candidates])
        self._scratch, self._types = scratch, dict[str, str]()
        self._session = self._open(net.widened() if net.uses_half else net)

    def _open(self, net: Network) -> CpuSession:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            network.save(net.cut(self._watched, {}), Path(folder, ONNX))
            return CpuSession(Path(folder, ONNX))

    def _candidates(self) -> dict[str, list[str]]:
        """For each ONNX tensor: the outputs of its own node, then what may have been folded into that node."""
        origins, labels = self.original.origins, self.original.labels
        by_label, children = defaultdict(list), defaultdict(list)
        for name, origin in origins.items():
            by_label[labels[name]].append(name)
            for parent in origin.parents or [""]:
                children[parent].append(name)
        present = {self.net.label(t) for t, node in self.net.producers.items() if node.op_type not in MOVES}
        found = {}
        for label, own in by_label.items():
            twins = (other for name in own for parent in origins[name].parents or [""] for other in children[parent])
            names = [*own, *(t for t in twins if labels[t] not in present and origins[t].op == origins[own[0]].op)]
            for name in names:
                names += [c for c in children[name] if labels[c] not in present and c not in names][
                    : max(MOST_FOLDED - len(names), 0)
                ]
            found[label] = names
        return {t: found[label] for t in self.net.producers if (label := self.net.label(t)) in found}

    def failing_ends(self, sample: Sample) -> list[str]:
        results = self.criteria.compare("onnx", self._session.run(sample.inputs), ends_of(sample))
        return [comparison.output for comparison in results if not comparison.passed]

    def match(self, sample: Sample, failing: list[str]) -> tuple[dict[str, Anchor], Tensors]:
        """Tensors that agree are anchors. One that does not is an anchor only if its error reaches a failing output."""
        inner, got = self.original.inner(sample), self._session.run(sample.inputs)
        if not self._types:
            typed = self._open(self.net).run(sample.inputs) if self.net.uses_half else got
            self._types = {name: array.dtype.name for name, array in typed.items()}
        for name, array in inner.items():
            origin = self.original.origins[name]
            origin.peak = max(origin.peak, float(np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=0)))
        pairs, close = {}, set()
        for tensor, names in self.candidates.items():
            if (best := _nearest(got[tensor], {name: inner[name] for name in names if name in inner})) is not None:
                result = compare_arrays("", tensor, got[tensor], best[1], self.criteria.tolerance)
                if is_close(result, self.criteria.tolerance):
                    close.add(tensor)
                pairs[tensor] = *best, result.passed
        suspects = self.net.upstream(failing, close)
        chosen: dict[str, tuple[str, np.ndarray]] = {}
        for tensor, (origin_name, want, passed) in pairs.items():
            if passed or (tensor in suspects and self._is_result(tensor, origin_name)):
                chosen.setdefault(origin_name, (tensor, want))
        anchors = {tensor: Anchor(name, self._types[tensor]) for name, (tensor, _) in chosen.items()}
        return anchors, {tensor: np.asarray(want, order="C") for tensor, want in chosen.values()}

    def _is_result(self, tensor: str, origin: str) -> bool:
        """Whether the tensor is what its node hands on, and not a step on the way."""
        op, label = self.net.producers[tensor].op_type, self.net.label(tensor)
        if op in MOVES and op != self.original.origins[origin].op and tensor not in self.net.outputs:
            return False
        pending = [tensor]
        for name in pending:
            for reader in self.readers[name]:
                if self.net.producers[reader].op_type in MOVES:
                    pending.append(reader)
                elif self.net.label(reader) != label:
                    return True
        return any(name in self.net.outputs or not self.readers[name] for name in pending)


def _nearest(got: np.ndarray, candidates: Mapping[str, np.ndarray]) -> tuple[str, np.ndarray] | None:
    """The candidate, in the order of axes, that is most like `got`. The first wins a tie."""
    step = got.size // MOST_COMPARED * 2 + 1
    some = np.asarray(got.flat[::step])

    def distance(pair: tuple[str, np.ndarray]) -> float:
        return float(np.minimum(errors(some, np.asarray(pair[1].flat[::step])), 1e30).sum())

    alike = {name: a for name, a in candidates.items() if got.size and (a.dtype.kind == "f") == (got.dtype.kind == "f")}
    return min(((n, view) for n, a in alike.items() for view in _views(a, got.shape)), key=distance, default=None)


def _views(array: np.ndarray, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """The array in this shape: as it is, with its channels moved, or in the only order that fits."""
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
        yield (
            squeezed.transpose(order)[tuple(None if size == 1 else slice(None) for size in shape)]
            if shape
            else squeezed
        )
