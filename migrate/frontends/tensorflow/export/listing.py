"""The table of ops. `python -m migrate.frontends.tensorflow.export.listing docs/ops.md` writes it anew."""

from __future__ import annotations

import sys
from collections import defaultdict
from pathlib import Path

from migrate.frontends.tensorflow.export import tf2onnx_ops
from migrate.frontends.tensorflow.export.ops import entries
from migrate.frontends.tensorflow.export.tracer import CONTROL_FLOW

HEADING = "## Supported ops\n"


def table() -> str:
    own = entries()
    rows = defaultdict(list)
    for name, entry in sorted(own.items()):
        rows[entry.lower.__module__.rpartition(".")[2].replace("_", " "), entry.limits].append(name)
    others = tf2onnx_ops.handlers().keys() - own.keys() - set(CONTROL_FLOW)
    rows["through tf2onnx", ""] = sorted(others & tf2onnx_ops.TRUSTED)
    untested = "Not in the differential tests: only each conversion's own validation checks them."
    rows["through tf2onnx", untested] = sorted(others - tf2onnx_ops.TRUSTED)
    lines = [f"| {family} | {', '.join(ops)} | {limits} |" for (family, limits), ops in sorted(rows.items()) if ops]
    return "\n".join([HEADING, "| Family | Ops | Limits |", "|---|---|---|", *lines, ""])


if __name__ == "__main__":
    page = Path(sys.argv[1])
    page.write_text(page.read_text(encoding="utf-8").partition(HEADING)[0] + table(), encoding="utf-8")
