"""What a script asks of its model, and whether a bundle that was made without the script gives that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from migrate.bundle.folder import Bundle, sha256
from migrate.bundle.report import Report
from migrate.errors import InputError
from migrate.frontends.model import engine_name


@dataclass(frozen=True)
class Request:
    shapes: Mapping[str, tuple[int, ...]]
    """Without the batch axis."""
    outputs: Sequence[str]
    smallest_batch: int
    largest_batch: int
    precision: str

    def options(self) -> dict[str, Any]:
        ends = self.smallest_batch, self.largest_batch
        inputs = {name: [(size, *shape) for size in ends] for name, shape in self.shapes.items()}
        return {"inputs": inputs, "outputs": self.outputs, "precision": self.precision}

    def has_batches(self, report: Report) -> bool:
        ranges = [spec.profile(0) for spec in report.inputs if spec.name in self.shapes and spec.shape]
        return all(low[0] <= self.smallest_batch and self.largest_batch <= high[0] for low, _, high in ranges)

    def misfit(self, bundle: Bundle) -> InputError | None:
        report, found = bundle.report, {spec.name: list(spec.shape) for spec in bundle.report.inputs}
        for name, shape in self.shapes.items():
            if name not in found or [s for s in found[name][1:] if s != 1] != [s for s in shape if s != 1]:
                return InputError(
                    f"the script registers {name!r} as {list(shape)}, and {bundle.path} takes {found}.",
                    "Convert again with --input and --io-layout to match.",
                )
        outputs = [spec.name for spec in report.outputs]
        named = [name for name in map(engine_name, self.outputs) if not name.startswith("MarkOutput_")]
        if outputs[: len(named)] != named and len(named) == len(self.outputs):
            return InputError(f"{bundle.path} gives {outputs}, not {named}.", "Convert again with -O, in that order.")
        if not self.has_batches(report):
            name = next(iter(self.shapes))
            ends = ("x".join(map(str, (size, *found[name][1:]))) for size in (self.smallest_batch, self.largest_batch))
            return InputError(
                f"the script takes batches of {self.smallest_batch} to {self.largest_batch}, and {bundle.path} not.",
                f"Convert again with  --input {name}={'..'.join(ends)}",
            )
        if report.precision == "fp32" != self.precision:
            return InputError(
                f"the script asks for {self.precision}, and {bundle.path} is in fp32.",
                f"Convert again with  --precision {self.precision}",
            )
        return None


def frozen_graph(bundle: Bundle) -> Path | None:
    """Return the file that a bundle was made from, if that alone says what the model is, and it has not changed."""
    model = bundle.report.model
    if "path" not in model or bundle.report.pinned or not model["format"].startswith("graphdef"):
        return None
    places = Path(model["path"]), bundle.path.parent / Path(model["path"]).name
    return next((path for path in places if path.is_file() and sha256([path]) == model.get("sha256")), None)
