"""Run rewrites, verify the result once, and on a mismatch find the rewrite at fault and leave it out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from rewrites.ir.errors import UnsupportedError
from rewrites.ir.graph import Graph, replace
from rewrites.ir.retrace import retrace
from rewrites.ir.values import Node, Value

MOST_SWEEPS = 8


@dataclass(frozen=True)
class Skipped:
    """A near miss: the pattern is there, and this is why it was left alone."""

    reason: str


Outcome: TypeAlias = Value | dict[Value, Value] | Skipped | None
"""What a node's output is replaced with, or replacements for several tensors, or why nothing is."""
Check: TypeAlias = Callable[[Graph], str | None]
"""Says what is wrong with a graph's values, or None."""


@dataclass
class Record:
    """What one rewrite did."""

    name: str
    applied: int = 0
    skipped: dict[str, int] = field(default_factory=dict)
    rolled_back: str | None = None


@dataclass(frozen=True)
class Rewrite:
    name: str
    run: Callable[[Graph, Record], Graph]
    """May change the graph that it is given, and returns the one to go on with."""


def rewrite(*ops: str, sweeps: int = MOST_SWEEPS) -> Callable[[Callable[[Node], Outcome]], Rewrite]:
    """Declare a rewrite that is tried on every node of these ops, until it changes nothing."""

    def declare(function: Callable[[Node], Outcome]) -> Rewrite:
        def run(graph: Graph, record: Record) -> Graph:
            graph.builder.in_order = False
            for _ in range(sweeps):
                if not _sweep(graph, [node for node in graph.walk() if node.op in ops], function, record):
                    break
            return graph

        return Rewrite(function.__name__, run)

    return declare


def whole_graph(function: Callable[[Graph], Graph | Skipped | None]) -> Rewrite:
    """Declare a rewrite that returns a new graph, or None if it has nothing to do."""

    def run(graph: Graph, record: Record) -> Graph:
        result = function(graph)
        if isinstance(result, Skipped):
            record.skipped = {result.reason: 1}
        elif result is not None:
            record.applied += 1
            return result
        return graph

    return Rewrite(function.__name__, run)


def run_unchecked(graph: Graph, rewrites: Sequence[Rewrite]) -> tuple[Graph, list[Record]]:
    """Apply the rewrites with no retrace and no rollback, and list those that applied. The given graph is used up."""
    records = []
    for step in rewrites:
        graph = step.run(graph, record := Record(step.name))
        records += [record] if record.applied else []
    return graph, records


def _sweep(graph: Graph, nodes: list[Node], function: Callable[[Node], Outcome], record: Record) -> bool:
    before, reasons, b = record.applied, Counter[str](), graph.builder
    made = b.made
    for node in nodes:
        if node.dead:
            continue
        b.label = node.y.label
        try:
            outcome = function(node)
        except UnsupportedError as error:
            outcome = Skipped(str(error))
        if isinstance(outcome, Skipped):
            reasons[outcome.reason] += 1
        elif outcome is not None and outcome is not node.y:
            for old, new in ({node.y: outcome} if isinstance(outcome, Value) else outcome).items():
                _check_fit(old, new)
                replace(old, new)
            record.applied += 1
    record.skipped = dict(reasons) or (record.skipped if not nodes else {})
    if record.applied > before or b.made > made:
        graph.tidy()
    return record.applied > before


def _check_fit(old: Value, new: Value) -> None:
    fixed = [(a, b) for a, b in zip(old.shape, new.shape, strict=False) if isinstance(a, int) and isinstance(b, int)]
    if old.dtype != new.dtype or old.rank != new.rank or any(a != b for a, b in fixed):
        raise ValueError(f"it replaced {old.dtype}{list(old.shape)} with {new.dtype}{list(new.shape)}")


@dataclass
class Result:
    graph: Graph
    records: list[Record]
    fault: str | None = None
    """What the check says of `graph`. Rewrites are never its cause: the graph was wrong before them."""


def run(source: Graph, rewrites: Sequence[Rewrite], check: Check | None = None) -> Result:
    """Apply the rewrites to a copy of the graph. One that raises, or that makes `check` fail, is rolled back."""
    left_out: dict[str, str] = {}
    source_is_right = False
    while True:
        steps = [step for step in rewrites if step.name not in left_out]
        try:
            graph, records = _apply(source, steps)
        except _RewriteError as error:
            left_out[str(error)] = f"it failed: {error.__cause__!r}"
            continue
        fault = check(graph) if check else None
        if check is None or fault is None:
            return Result(graph, [*records, *(Record(name, rolled_back=why) for name, why in left_out.items())])
        if not source_is_right and (first_fault := check(source)) is not None:
            return Result(source, [], first_fault)
        source_is_right = True
        right, wrong = -1, len(steps)
        while wrong - right > 1:
            middle = (right + wrong) // 2
            found = check(_apply(source, steps[:middle])[0])
            right, wrong, fault = (right, middle, found) if found else (middle, wrong, fault)
        if wrong == 0:
            return Result(source, [Record("fold_constants", rolled_back=f"it changed the values: {fault}")])
        left_out[steps[wrong - 1].name] = f"it changed the values: {fault}"


class _RewriteError(Exception):
    """The rewrite of this name raised an exception."""


def _apply(source: Graph, steps: Sequence[Rewrite]) -> tuple[Graph, list[Record]]:
    graph = retrace(source)
    records: dict[str, Record] = {}
    for step in steps:
        try:
            graph = step.run(graph, records.setdefault(step.name, Record(step.name)))
        except Exception as error:
            raise _RewriteError(step.name) from error
    return graph, [record for record in records.values() if record.applied or record.skipped]
