"""Take the packages of the UFF flow, TensorRT and PyCUDA from `migrate.legacy`."""

from __future__ import annotations

import re
from collections.abc import Sequence

import libcst as cst
from libcst import matchers as m
from libcst.helpers import get_full_name_for_node

PACKAGES = ("uff", "graphsurgeon", "tensorrt")
PYCUDA = ("driver", "autoinit", "autoprimaryctx")
Body = Sequence[cst.BaseSmallStatement]


def _from(package: str, aliases: Sequence[cst.ImportAlias]) -> cst.ImportFrom:
    module = cst.parse_expression(package)
    assert isinstance(module, cst.Attribute | cst.Name)
    return cst.ImportFrom(module, [alias.with_changes(comma=cst.MaybeSentinel.DEFAULT) for alias in aliases])


class Imports(cst.CSTTransformer):
    """`code` is the file without comments and strings."""

    def __init__(self, code: str) -> None:
        super().__init__()
        self._dotted = set(re.findall(r"\bimport[ \t]+(\w+)\.", code))
        self._uses_pycuda = re.search(r"(?<![\w.])pycuda\b", re.sub(r"(?m)^[ \t]*(import|from)\b.*", "", code))
        self._words = set(re.findall(r"(?<![\w.])\w+", code))

    def _moved(self, alias: cst.ImportAlias) -> cst.ImportFrom | None:
        package, _, rest = alias.evaluated_name.partition(".")
        if package in PACKAGES and not rest and (alias.asname or package not in self._dotted):
            return _from("migrate.legacy", [alias])
        if package == "pycuda" and rest in PYCUDA and (alias.asname or not (self._uses_pycuda or rest in self._words)):
            is_same = alias.evaluated_alias == rest
            return _from("migrate.legacy.pycuda", [cst.ImportAlias(cst.Name(rest), None if is_same else alias.asname)])
        return None

    def _rewritten(self, statement: cst.BaseSmallStatement) -> Body:
        if isinstance(statement, cst.Import) and any(map(self._moved, statement.names)):
            kept = [a.with_changes(comma=cst.MaybeSentinel.DEFAULT) for a in statement.names if not self._moved(a)]
            return [*([cst.Import(kept)] if kept else []), *filter(None, map(self._moved, statement.names))]
        if isinstance(statement, cst.ImportFrom) and statement.module is not None and not statement.relative:
            package, names = get_full_name_for_node(statement.module), statement.names
            listed = {"*"} if isinstance(names, cst.ImportStar) else {alias.evaluated_name for alias in names}
            if package in ("uff", "graphsurgeon") or (package == "pycuda" and listed <= set(PYCUDA)):
                return [statement.with_changes(module=cst.parse_expression(f"migrate.legacy.{package}"))]
            if package == "tensorrt" and listed <= {"UffParser", "UffInputOrder"}:
                return [statement.with_changes(module=cst.parse_expression("migrate.legacy"))]
        return [statement]

    def leave_SimpleStatementSuite(
        self, original_node: cst.SimpleStatementSuite, updated_node: cst.SimpleStatementSuite
    ) -> cst.BaseSuite:
        return updated_node.with_changes(body=[new for old in updated_node.body for new in self._rewritten(old)])

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.BaseStatement | cst.FlattenSentinel[cst.BaseStatement]:
        body = [new for old in updated_node.body for new in self._rewritten(old)]
        if len(updated_node.body) > 1:
            return updated_node.with_changes(body=body)
        further = [cst.SimpleStatementLine([statement]) for statement in body[1:]]
        return cst.FlattenSentinel([updated_node.with_changes(body=body[:1]), *further])


def with_legacy(module: cst.Module, name: str) -> cst.Module:
    """Import the package before anything can use it: among the first imports, and beside TensorRT if that is there."""
    line = cst.parse_statement("from migrate import legacy" + f" as {name}" * (name != "legacy"))
    body, place = list(module.body), int(module.get_docstring() is not None)
    if any(module.code_for_node(statement).strip().endswith(module.code_for_node(line).strip()) for statement in body):
        return module
    while place < len(body) and m.matches(body[place], m.SimpleStatementLine([m.Import() | m.ImportFrom()])):
        place += 1
    for index, statement in enumerate(body):
        is_import = m.matches(statement, m.SimpleStatementLine([m.ImportFrom()]))
        if is_import and "from migrate.legacy import tensorrt" in module.code_for_node(statement):
            place = index + 1
            break
    return module.with_changes(body=[*body[:place], line, *body[place:]])
