"""Loops whose steps do not depend on one another."""

from __future__ import annotations

from rewrites.driver import Outcome, Skipped, rewrite
from rewrites.ir.values import Node, Value
from rewrites.legalise.vectorise.rules import Lanes, across_lanes, spread


@rewrite("Loop")
def vectorise_maps(loop: Node) -> Outcome:
    """Replace Loop[n] { f(x[i]) }, as map_fn makes it, with f on all of x, which has one more axis."""
    body, trips = loop.attrs["body"], loop.arg(0)
    counter, going, *state = body.inputs
    if state or trips is None or body.outputs[0].node.x is not going:
        return None
    if (start := loop.arg(1)) is not None and (start.const is None or not start.const.all()):
        return Skipped("a condition decides whether it starts")
    n = trips if trips.const is None else trips.ints()[0]
    found: dict[Value, Lanes | Value] = {counter: Lanes(trips.builder.arange(n))}
    for node in body.nodes:
        args = [None if x is None else found.get(x, x) for x in node.args]
        if node.op == "Shape" and isinstance(x := args[0], Lanes):
            found[node.y] = trips.builder.vector(x.value.sizes[1:][node.attrs.get("start", 0) : node.attrs.get("end")])
        elif node.op == "Loop":
            return Skipped("it holds another loop")
        elif not any(isinstance(x, Lanes) for x in args):
            plain = [x for x in args if not isinstance(x, Lanes)]
            found.update(zip(node.outputs, node.apply_to(plain), strict=True))
        elif (results := across_lanes(node, args, n)) is None:
            return Skipped(f"its {node.op} cannot compute many steps at once")
        else:
            found.update((old, Lanes(new)) for old, new in zip(node.outputs, results, strict=True))
    return {old: spread(found[end], n) for old, end in zip(loop.outputs, body.outputs[1:], strict=True)}
