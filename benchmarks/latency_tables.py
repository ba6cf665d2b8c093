"""Choose each bundle's variant as `build` does, and set it beside its peers."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from benchmarks import engines
from benchmarks.engines import PRECISIONS, Row
from migrate.bundle.folder import Bundle
from migrate.runtime.selection import MARGIN

FINITE = "finite"
"""In the name of a variant that only --finite adds."""
BY_HAND = {"fp32": ("peer-fp32",), "fp16": ("peer-fp16", "peer-tf32", "peer-fp32"), "auto": ("peer-tf32", "peer-fp32")}
"""The peer's engine, and those that it falls back on if that one is wrong. TF32 is what TensorRT builds by default."""
MEAN, ANY_PEER = "Geometric mean", "The same, with peers that fail validation"


def _is_valid(row: Row, name: str) -> bool:
    return "ms" in row.get(name, ()) and not row[name]["problem"]


def chosen(folder: Path, row: Row, precision: str, is_finite: bool) -> str | None:
    best = None
    for variant in engines.variants(Bundle.open(folder / precision)):
        if _is_valid(row, name := variant.name) and (is_finite or FINITE not in name):
            best = name if best is None or row[name]["choosing_ms"] * MARGIN < row[best]["choosing_ms"] else best
    return best


def _markdown(lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(line)} |" for line in (lines[0], ["---"] * len(lines[0]), *lines[1:]))


def _by_hand(root: Path, rows: dict[str, Row], precision: str) -> str:
    lines = [[precision, "By hand", "trt-migrate", "Gain", "Variant", "With --finite", "Gain"]]
    gains, first = defaultdict(list), BY_HAND[precision][0]
    for model, row in rows.items():
        peer = next((name for name in BY_HAND[precision] if name not in row or _is_valid(row, name)), "")
        cell = f"{row[peer]['ms']:.3f}" if peer in row else ""
        lines.append([model, cell + f" ({peer.removeprefix('peer-')})" * (peer in row and peer != first)])
        for is_finite in (False, True):
            ours, gain = chosen(root / model, row, precision, is_finite), ""
            if ours and peer in row:
                gains[MEAN, is_finite].append(row[peer]["ms"] / row[ours]["ms"])
                gains[ANY_PEER, is_finite].append(row[first].get("ms", row[peer]["ms"]) / row[ours]["ms"])
                gain = f"{gains[MEAN, is_finite][-1]:.2f}"
            lines[-1] += [f"{row[ours]['ms']:.3f}" if ours else "none", gain, *[ours or ""] * (not is_finite)]
    for label in (MEAN, ANY_PEER):
        found = (gains[label, is_finite] for is_finite in (False, True))
        plain, finite = (f"**{statistics.geometric_mean(g):.3f}** of {len(g)}" if g else "" for g in found)
        lines.append([label, "", "", plain, "", "", finite])
    return _markdown(lines)


def _old_engines(root: Path, rows: dict[str, Row]) -> str:
    lines = [["Model", "Precision", "UFF", "trt-migrate", "Gain", "UFF, no CUDA graph", "trt-migrate", "Gain"]]
    for model, row in rows.items():
        for precision in (precision for precision in PRECISIONS if "ms" in row.get(f"uff-{precision}", ())):
            if (ours := chosen(root / model, row, precision, False)) is not None:
                old, new = row[f"uff-{precision}"], row[ours]
                lines.append([model, precision + "*" * bool(old["problem"])])
                for key in ("ms", "ms_without_graph"):
                    lines[-1] += [f"{old[key]:.3f}", f"{new[key]:.3f}", f"{old[key] / new[key]:.2f}"]
    return f"{_markdown(lines)}\n\n* The old engine fails validation." if len(lines) > 1 else ""


def tables(root: Path, rows: dict[str, Row]) -> str:
    spreads = [found["spread"] for row in rows.values() for found in row.values() if "ms" in found] or [0.0]
    notes = [
        f"Milliseconds. Spread between rounds: median {statistics.median(spreads):.1%}, most {max(spreads):.1%}.",
        *(f"{m} {n}: {found['problem']}" for m, row in rows.items() for n, found in row.items() if found["problem"]),
    ]
    parts = [*(_by_hand(root, rows, precision) for precision in PRECISIONS), _old_engines(root, rows), "\n".join(notes)]
    return "\n\n".join(filter(None, parts))
