"""A graph can hold ops that write files or call Python. Running the reference must not do that unasked."""

from __future__ import annotations

from collections.abc import Iterator

from migrate.errors import InputError
from migrate.sources.tensorflow import v1

SIDE_EFFECTS = frozenset(
    "WriteFile Save SaveV2 SaveSlices MergeV2Checkpoints PyFunc PyFuncStateless EagerPyFunc CreateSummaryFileWriter "
    "CreateSummaryDbWriter SaveDataset SaveDatasetV2 DatasetToTFRecord ExperimentalDatasetToTFRecord CacheDataset "
    "CacheDatasetV2 SnapshotDataset SnapshotDatasetV2 DebugIdentity DebugIdentityV2 DebugIdentityV3 Abort".split()
)


def has_side_effect(node: v1.NodeDef) -> bool:
    to_file = (
        node.op == "PrintV2" and "output_stream" in node.attr and node.attr["output_stream"].s.startswith(b"file:")
    )
    return node.op in SIDE_EFFECTS or to_file


def called_nodes(graph: v1.GraphDef) -> Iterator[v1.NodeDef]:
    """The graph's nodes, and those of every function that they call."""
    functions = {function.signature.name: function for function in graph.library.function}
    pending = list(graph.node)
    while pending:
        yield (node := pending.pop())
        for name in (node.op, *(f.name for attr in node.attr.values() for f in (attr.func, *attr.list.func))):
            if name in functions:
                pending.extend(functions.pop(name).node_def)


def refuse_side_effects(graph: v1.GraphDef) -> None:
    for node in filter(has_side_effect, called_nodes(graph)):
        raise unsafe(f"node {node.name!r} ({node.op}) would write files or run Python")


def unsafe(what: str) -> InputError:
    return InputError(f"the model holds code: {what}.", "If you trust its author, pass --allow-code.")
