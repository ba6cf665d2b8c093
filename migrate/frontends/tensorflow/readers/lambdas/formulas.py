"""Turn bytecode without branches or loops back into one expression. It covers Python 2.7 to 3.12."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator
from typing import Any

from migrate.frontends.tensorflow.readers.lambdas.marshalled import Code, UnreadableError

MOST_TERMS = 2000
OLD_DIVISION = "divide_as_python_2"
EVERY = {
    **{1: "pop", 9: "nothing", 11: "negate", 25: "index", 83: "give", 92: "unpack", 100: "constant", 102: "tuple"},
    **{103: "list", 106: "attribute", 108: "import", 109: "import_from", 116: "name", 124: "local", 125: "store"},
    133: "slice",
}
OLD_OPERATORS = {
    **{16: ast.MatMult, 19: ast.Pow, 20: ast.Mult, 22: ast.Mod, 23: ast.Add, 24: ast.Sub, 26: ast.FloorDiv},
    **{27: ast.Div, 28: ast.FloorDiv, 29: ast.Div, 55: ast.Add, 56: ast.Sub, 57: ast.Mult, 67: ast.Pow},
}
NEW_OPERATORS = {
    0: ast.Add,
    2: ast.FloorDiv,
    4: ast.MatMult,
    5: ast.Mult,
    6: ast.Mod,
    8: ast.Pow,
    10: ast.Sub,
    11: ast.Div,
}
FIRST_IN_PLACE, FIRST_WITH_ARGUMENT, RESUME = 13, 90, 151
BYTES = {**EVERY, **dict.fromkeys(OLD_OPERATORS, "operator"), 131: "call_with_pairs", 136: "free"}
"""Until Python 3.5 an instruction has one byte or three."""
PYTHON_2 = {**BYTES, **dict.fromkeys((21, 58), "old_divide"), **dict.fromkeys(range(30, 34), "old_slice")}
WORDS = {**BYTES, 131: "call", 141: "call_with_names", 160: "attribute", 161: "call", 162: "extend"}
CACHED = {
    **EVERY,
    **dict.fromkeys((0, 2, 149, RESUME, 166), "nothing"),
    **{26: "index_by_ends", 121: "give_constant", 122: "new_operator", 137: "local", 160: "attribute"},
    **{162: "extend", 171: "call", 172: "keywords"},
}
"""Since Python 3.11, with caches between the instructions."""
ON_WINDOWS = {ord("/"): ord("\\")}
"""There Keras replaces each backslash in the bytes, also the op that unpacks. These Pythons have no op for a slash."""


def formula_of(code: Code) -> ast.expr:
    if code.takes_stars:
        raise UnreadableError("it takes any number of arguments")
    readings = {"2.7": [_in_bytes], "3.0 to 3.7": [_in_words, _in_bytes], "3.8 to 3.10": [_in_words]}
    for reading in readings.get(code.python, [_with_caches]):
        try:
            return _Machine(code).run(list(reading(code)))
        except (LookupError, TypeError, AttributeError):
            continue
    raise UnreadableError("it is no plain formula in the bytecode of Python 2.7 to 3.12")


def _in_bytes(code: Code) -> Iterator[tuple[str, int]]:
    table, stream = PYTHON_2 if code.python == "2.7" else BYTES, iter(code.instructions)
    for op in (ON_WINDOWS.get(op, op) for op in stream):
        yield table[op], int.from_bytes(itertools.islice(stream, 2), "little") if op >= FIRST_WITH_ARGUMENT else op


def _ops(code: Code) -> list[int]:
    return [ON_WINDOWS.get(op, op) for op in code.instructions[::2]]


def _in_words(code: Code) -> Iterator[tuple[str, int]]:
    for op, argument in zip(_ops(code), code.instructions[1::2], strict=False):
        yield WORDS[op], argument if op >= FIRST_WITH_ARGUMENT else op


def _with_caches(code: Code) -> Iterator[tuple[str, int]]:
    ops = _ops(code)
    for place, (op, argument) in (
        enumerate(zip(ops, code.instructions[1::2], strict=False)) if RESUME in ops[:2] else ()
    ):
        has_flag = op == 116 or (op == 106 and not any(ops[place + 1 : place + 10]))  # Python 3.12 has nine caches.
        yield CACHED[op], argument >> has_flag


def dotted(node: ast.AST) -> str | None:
    """Return a name such as `tf.nn.relu`, or None for any other expression."""
    if isinstance(node, ast.Attribute):
        return (owner := dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def _constant(value: Any) -> ast.expr:
    if isinstance(value, Code):
        raise UnreadableError("it defines a function or a comprehension")
    if isinstance(value, tuple):
        return ast.Tuple(list(map(_constant, value)))
    return ast.Constant(value.decode(errors="replace") if isinstance(value, bytes) else value)


def _slice(*ends: Any) -> ast.Slice:
    return ast.Slice(*(None if isinstance(end, ast.Constant) and end.value is None else end for end in ends))


class _Machine:
    """A stack of expressions, with a method for each instruction. A local variable stands for its expression."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.stack: list[Any] = []
        self.keywords: tuple[str, ...] = ()
        self.locals: dict[str, Any] = {name: ast.Name(name) for name in (*code.variables[: code.arguments], *code.free)}

    def run(self, instructions: list[tuple[str, int]]) -> ast.expr:
        for name, argument in instructions:
            if name.startswith("give"):
                result: ast.expr = self.stack.pop() if name == "give" else self._constant(argument)
                if len(list(itertools.islice(ast.walk(result), MOST_TERMS))) == MOST_TERMS:
                    raise UnreadableError("its formula is too long")
                return result
            if (value := getattr(self, f"_{name}")(argument)) is not None:
                self.stack.append(value)
        raise LookupError("no result")

    def _take(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _nothing(self, _: int) -> None:
        pass

    def _pop(self, _: int) -> None:
        if dotted(self.stack.pop()) is None:
            raise UnreadableError("it has a statement that gives no value")

    def _constant(self, index: int) -> ast.expr:
        return _constant(self.code.constants[index])

    def _name(self, index: int) -> ast.expr:
        name = self.code.names[index]
        return ast.Constant(name == "True") if name in ("True", "False") else ast.Name(name)  # Names in Python 2.

    def _local(self, index: int) -> Any:
        return self.locals[self.code.variables[index]]

    def _free(self, index: int) -> Any:
        return self.locals[self.code.free[index]]

    def _store(self, index: int) -> None:
        self.locals[self.code.variables[index]] = self.stack.pop()

    def _attribute(self, index: int) -> ast.expr:
        return ast.Attribute(self.stack.pop(), self.code.names[index])

    def _import(self, index: int) -> ast.expr:
        module, wanted = self.code.names[index], self._take(2)[1]
        return ast.Name(module if isinstance(wanted, ast.Tuple) else module.partition(".")[0])

    def _import_from(self, index: int) -> ast.expr:
        return ast.Attribute(self.stack[-1], self.code.names[index])

    def _tuple(self, count: int) -> ast.expr:
        return ast.Tuple(self._take(count))

    def _list(self, count: int) -> ast.expr:
        return ast.List(self._take(count))

    def _extend(self, _: int) -> ast.expr:
        first, second = self._take(2)
        return ast.List([*first.elts, *second.elts])

    def _unpack(self, count: int) -> None:
        whole = self.stack.pop()
        self.stack += [ast.Subscript(whole, ast.Constant(index)) for index in reversed(range(count))]

    def _slice(self, count: int) -> ast.expr:
        return _slice(*self._take(count))

    def _index(self, _: int) -> ast.expr:
        return ast.Subscript(*self._take(2))

    def _index_by_ends(self, _: int) -> ast.expr:
        whole, *ends = self._take(3)
        return ast.Subscript(whole, _slice(*ends))

    def _old_slice(self, op: int) -> ast.expr:
        stop, start = (self.stack.pop() if (op - 30) & bit else None for bit in (2, 1))
        return ast.Subscript(self.stack.pop(), _slice(start, stop))

    def _negate(self, _: int) -> ast.expr:
        return ast.UnaryOp(ast.USub(), self.stack.pop())

    def _binary(self, operator: Any) -> ast.expr:
        left, right = self._take(2)
        return ast.BinOp(left, operator(), right)

    def _operator(self, op: int) -> ast.expr:
        return self._binary(OLD_OPERATORS[op])

    def _new_operator(self, number: int) -> ast.expr:
        return self._binary(NEW_OPERATORS[number % FIRST_IN_PLACE])

    def _old_divide(self, _: int) -> ast.expr:
        if any(isinstance(side, ast.Constant) and isinstance(side.value, float) for side in self.stack[-2:]):
            return self._binary(ast.Div)
        return ast.Call(ast.Name(OLD_DIVISION), self._take(2), [])

    def _keywords(self, index: int) -> None:
        self.keywords = self.code.constants[index]

    def _call(self, count: int) -> ast.expr:
        names, self.keywords = self.keywords, ()
        named = [ast.keyword(name, value) for name, value in zip(names, self._take(len(names)), strict=True)]
        function, *positional = self._take(count - len(names) + 1)
        return ast.Call(function, positional, named)

    def _call_with_names(self, count: int) -> ast.expr:
        self.keywords = tuple(name.value for name in self.stack.pop().elts)
        return self._call(count)

    def _call_with_pairs(self, counts: int) -> ast.expr:
        named, positional = divmod(counts, 256)
        pairs = self._take(2 * named)
        self.keywords = tuple(name.value for name in pairs[::2])
        self.stack += pairs[1::2]
        return self._call(positional + named)
