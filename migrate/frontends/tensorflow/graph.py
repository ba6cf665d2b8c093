"""A GraphDef, or a function in one, indexed for walking. The protobuf is never changed through it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from migrate.frontends.tensorflow.library import float_content, op_def_registry, tf, v1

T = TypeVar("T", bound=Hashable)
CALLS, LOOPS = ("PartitionedCall", "StatefulPartitionedCall"), ("While", "StatelessWhile")
IFS, CASES = ("If", "StatelessIf"), ("Case", "StatelessCase")
SWITCHES, MERGES, SELECTS = ("Switch", "RefSwitch"), ("Merge", "RefMerge"), ("Select", "SelectV2")


def depth_first(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]], after: bool = False) -> Iterator[T]:
    """Yield all that the starts lead to, the last neighbour first. With `after`, each comes after its neighbours."""
    seen, pending = set(), [(item, False) for item in starts]
    while pending:
        item, is_due = pending.pop()
        if is_due:
            yield item
        elif item not in seen:
            seen.add(item)
            others = [(other, False) for other in neighbours(item)]
            pending += [(item, True), *others] if after else [*others, (item, True)]


def callees(node: v1.NodeDef) -> list[str]:
    """List the node's op, which may be a function, and then each function that its attributes name."""

    def named(attrs: Any) -> list[str]:
        functions = (function for attr in attrs.values() for function in (attr.func, *attr.list.func) if function.name)
        return [name for function in functions for name in (function.name, *named(function.attr))]

    return [node.op, *named(node.attr)]


class Ref(NamedTuple):
    """A tensor: a node and one of its outputs."""

    node: str
    port: int = 0

    @classmethod
    def parse(cls, text: str) -> Ref:
        node, _, port = text.rpartition(":")
        return cls(node, int(port)) if node and port.isdecimal() else cls(text)

    def __str__(self) -> str:
        return f"{self.node}:{self.port}"

    @property
    def short(self) -> str:
        return str(self) if self.port else self.node


def by_tensor(signature: dict[str, str]) -> dict[Ref, str]:
    return {Ref.parse(tensor): key for key, tensor in signature.items()}


class TfNode:
    def __init__(self, proto: v1.NodeDef, signature: Any) -> None:
        self.proto, self.signature = proto, signature
        self.name: str = proto.name
        self.op: str = proto.op
        self.inputs = [Ref.parse(text) for text in proto.input if not text.startswith("^")]
        self.controls: list[str] = [text[1:] for text in proto.input if text.startswith("^")]

    @cached_property
    def attrs(self) -> dict[str, Any]:
        """Read the attributes as Python values, with the op's defaults. Types are tf.DType; tensors stay protobufs."""
        declared = self.signature.attr if self.signature else ()
        raw = {attr.name: attr.default_value for attr in declared if attr.HasField("default_value")}
        raw.update((key, value) for key, value in self.proto.attr.items() if not key.startswith("_"))
        return {key: _plain(value) for key, value in raw.items()}

    def argument_types(self, argument: Any) -> list[tf.DType]:
        if argument.type_list_attr:
            return list(self.attrs.get(argument.type_list_attr, ()))
        dtype = self.attrs.get(argument.type_attr, tf.float32) if argument.type_attr else tf.as_dtype(argument.type)
        return [dtype.base_dtype] * (self.attrs.get(argument.number_attr, 1) if argument.number_attr else 1)

    @cached_property
    def output_types(self) -> list[tf.DType]:
        """List the outputs' types. For an op that TensorFlow does not know, guess one."""
        if self.signature is None:
            return [self.attrs.get("T", tf.float32)]
        return [dtype for argument in self.signature.output_arg for dtype in self.argument_types(argument)]

    @property
    def outputs(self) -> list[Ref]:
        return [Ref(self.name, port) for port in range(len(self.output_types))]

    @cached_property
    def floats(self) -> np.ndarray | None:
        """Read a packed float32 constant. The export and the reference share the array, which is read-only."""
        is_constant = self.op == "Const" and "value" in self.proto.attr
        return float_content(self.proto.attr["value"].tensor) if is_constant else None

    def constant(self) -> np.ndarray | None:
        return tf.make_ndarray(self.attrs["value"]) if self.op == "Const" else None


def _plain(attr: v1.AttrValue) -> Any:
    kind = attr.WhichOneof("value")
    if kind == "list":
        return [_item(k, item) for k in ("s", "i", "f", "b", "type", "shape", "func") for item in getattr(attr.list, k)]
    return None if kind is None else _item(kind, getattr(attr, kind))


def _item(kind: str, value: Any) -> Any:
    if kind == "shape":
        return None if value.unknown_rank else [dim.size for dim in value.dim]
    if kind == "type":
        return tf.as_dtype(value) if value else None
    return value.decode(errors="replace") if kind == "s" else value.name if kind == "func" else value


class TfGraph:
    def __init__(self, protos: Iterable[v1.NodeDef], functions: Mapping[str, Any]) -> None:
        self.functions = functions
        self.nodes = {proto.name: TfNode(proto, self._signature(proto.op)) for proto in protos}

    @classmethod
    def of(cls, graph: v1.GraphDef) -> TfGraph:
        return cls(graph.node, {function.signature.name: function for function in graph.library.function})

    def _signature(self, op: str) -> Any:
        return self.functions[op].signature if op in self.functions else op_def_registry.get(op)

    def function(self, name: str) -> tuple[TfGraph, list[str], list[Ref]]:
        """Return a library function as (its graph, the nodes of its arguments, its results)."""
        definition = self.functions[name]
        arguments = [argument.name for argument in definition.signature.input_arg]
        placeholders = [v1.NodeDef(name=argument, op="Placeholder") for argument in arguments]
        graph = TfGraph([*placeholders, *definition.node_def], self.functions)

        def resolve(text: str) -> Ref:
            if text.count(":") < 2:
                return Ref(text.partition(":")[0])
            node, output, index = text.rsplit(":", 2)
            port, producer = int(index), graph.nodes[node]
            for argument in producer.signature.output_arg if producer.signature else ():
                if argument.name == output:
                    break
                port += len(producer.argument_types(argument))
            return Ref(node, port)

        for node in graph.nodes.values():
            node.inputs = [resolve(text) for text in node.proto.input if not text.startswith("^")]
        return graph, arguments, [resolve(definition.ret[result.name]) for result in definition.signature.output_arg]

    def unchanged(self, body: str) -> list[bool]:
        """Tell for each argument of a loop's body whether the body returns it as it is."""
        graph, arguments, results = self.function(body)
        return [graph.source_of(ref).name == name for ref, name in zip(results, arguments, strict=False)]

    @cached_property
    def consumers(self) -> dict[str, list[TfNode]]:
        found = defaultdict(list)
        for node in self.nodes.values():
            for name in dict.fromkeys(ref.node for ref in node.inputs):
                found[name].append(node)
        return found

    def source_of(self, ref: Ref, *through: str) -> TfNode:
        """Return the producer of a tensor, looking through Identity and the given ops."""
        node = self.nodes[ref.node]
        for _ in self.nodes:
            if node.op not in ("Identity", *through) or not node.inputs:
                break
            node = self.nodes[node.inputs[0].node]
        return node

    def dtype(self, ref: Ref) -> tf.DType:
        types = self.nodes[ref.node].output_types
        if self.nodes[ref.node].signature is None:  # What reads the result of an unknown op knows its type.
            for reader in (node for node in self.consumers.get(ref.node, ()) if node.signature and ref in node.inputs):
                taken = [dtype for argument in reader.signature.input_arg for dtype in reader.argument_types(argument)]
                if len(taken) == len(reader.inputs):
                    return taken[reader.inputs.index(ref)]
        return types[min(ref.port, len(types) - 1)]

    def upstream(self, tensors: Iterable[Ref], cuts: Iterable[Ref] = ()) -> dict[str, TfNode]:
        """Return the nodes whose results flow into these tensors, not looking past the cuts."""
        stops = set(cuts)

        def producers(refs: Iterable[Ref]) -> list[str]:
            return [ref.node for ref in refs if ref not in stops and ref.node in self.nodes]

        return {n: self.nodes[n] for n in depth_first(producers(tensors), lambda n: producers(self.nodes[n].inputs))}

    def downstream(self, names: Iterable[str], passes: Callable[[TfNode], bool] = lambda node: True) -> set[str]:
        """Return these nodes, and those that their results flow into through nodes that pass."""
        return set(depth_first(names, lambda name: (n.name for n in self.consumers.get(name, ()) if passes(n))))
