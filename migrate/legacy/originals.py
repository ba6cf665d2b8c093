"""Keep the TensorFlow ops that a plugin replaces, inside the plugin's node. Most need no plugin any more."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from migrate.frontends.tensorflow.library import op_def_registry, v1
from migrate.frontends.tensorflow.substitution import all_nodes
from migrate.frontends.uff.file import PLUGIN_SUFFIX
from migrate.frontends.uff.graph import ORIGINAL, UNEDITED, Edge
from migrate.frontends.uff.lower_plugins import PLUGINS
from migrate.frontends.uff.stock.catalogue import CATALOGUE

PLAIN_STAND_INS = ("Placeholder", "ConcatV2", "Const")


def node_of(text: str) -> str:
    return Edge.parse(text.lstrip("^")).node


def snapshot(graph: v1.GraphDef) -> bytes | None:
    """Return a copy of a detector that no edit has touched yet."""
    ops = {node.op for node in all_nodes(graph)}
    is_whole = any("NonMaxSuppression" in op for op in ops) and not any(op.endswith("_TRT") for op in ops)
    return bytes(graph.SerializeToString(deterministic=True)) if is_whole else None


def attach(node: v1.NodeDef, unedited: bytes | None) -> None:
    """Give NMS_TRT the graph to be proven against. Its fields were typed by hand, and nothing else can check them."""
    if node.op == "NMS_TRT" and unedited is not None and UNEDITED not in node.attr:
        node.attr[UNEDITED].s = unedited


def remember(
    plugin: v1.NodeDef, replaced: Sequence[v1.NodeDef], results: Collection[str], renamed: Callable[[str], str]
) -> None:
    """Store the replaced ops in the plugin, if they have one result. `results` are their tensors that others read."""
    if plugin.op in PLAIN_STAND_INS or f"_{plugin.op}" in PLUGINS:
        return
    if (listed := CATALOGUE.get(f"_{plugin.op}")) is not None and listed.gives == "crops":
        return  # The layers after it were rewired for the plugin's shape.
    is_tensorflow_op = op_def_registry.get(plugin.op) is not None and not any(map(PLUGIN_SUFFIX.search, plugin.attr))
    if is_tensorflow_op and all(node.op != plugin.op for node in replaced):
        return  # Another op was chosen on purpose, such as an Identity for a dropout.
    inside = {node.name for node in replaced}
    unread = inside - {node_of(text) for node in replaced for text in node.input}
    ends = {text.removesuffix(":0") for text in results if text[0] != "^"} or unread
    if len(ends) != 1:
        return

    def moved(text: str) -> str:
        return f"{plugin.name}/original/{text}" if node_of(text) in inside else renamed(text)

    part = v1.GraphDef()
    part.node.add(name="what the plugin reads", input=plugin.input)
    part.node.add(name="what it gives", input=map(moved, ends))
    for node in replaced:
        part.node.append(node)
        part.node[-1].name, part.node[-1].input[:] = moved(node.name), [moved(t) for t in node.input if t[0] != "^"]
    plugin.attr[ORIGINAL].s = part.SerializeToString()


def recall(plugin: v1.NodeDef, present: Collection[str]) -> tuple[str | None, list[v1.NodeDef]]:
    """Return the stored result and nodes, unless later edits have taken away what they read."""
    if ORIGINAL not in plugin.attr:
        return None, []
    read_then, result, *nodes = v1.GraphDef.FromString(plugin.attr[ORIGINAL].s).node
    if len(read_then.input) != len(plugin.input):
        return None, []
    gone = {old: new for old, new in zip(read_then.input, plugin.input, strict=True) if node_of(old) not in present}
    for node in nodes:
        node.input[:] = [gone.get(text, text) for text in node.input]
    inside = {node.name for node in nodes}
    is_whole = all(node_of(text) in inside or node_of(text) in present for node in nodes for text in node.input)
    return (result.input[0], nodes) if is_whole else (None, [])
