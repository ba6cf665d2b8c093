"""Rewrite the removed calls in Python source. Whatever is not certain stays, and is reported."""

from __future__ import annotations

import re
from collections.abc import Sequence

import libcst as cst
from libcst import matchers as m

from migrate.legacy.scanning.receivers import receivers

HELPERS = {
    "build_cuda_engine": "build_engine",
    "binding_is_input": "is_input",
    "get_binding_dtype": "tensor_dtype",
    "get_binding_index": "tensor_index",
    "get_binding_shape": "sample_shape",
    "set_binding_shape": "set_input_shape",
    "execute_async": "enqueue",
    "execute_async_v2": "enqueue_v2",
}
"""Methods that only TensorRT has, and the functions of `migrate.legacy` that take their object first."""
RENAMED = {
    "num_bindings": "num_io_tensors",
    "get_binding_name": "get_tensor_name",
    "DimsCHW": "Dims3",
    "DimsNCHW": "Dims4",
}
SETTINGS = {"max_batch_size": "batch", "max_workspace_size": "workspace", "fp16_mode": "fp16"}
PER_PROFILE = re.compile(
    r"[/*]\s*[\w.]*num_optimization_profiles|"
    r"(?:active_optimization_profile\s*=|set_optimization_profile\w*\()(?!\s*0\b|=)"
)
"""With several profiles, each had its own bindings, and the script computes their positions."""
OLD_PLUGIN = re.compile(r"(?i)libflattenconcat\.so")


def _source(node: cst.CSTNode) -> str:
    return cst.Module([]).code_for_node(node)


def _text(node: cst.CSTNode) -> str | None:
    value = node.evaluated_value if isinstance(node, cst.SimpleString) else None
    return value if isinstance(value, str) else None


class Calls(cst.CSTTransformer):
    """`code` is the file without comments and strings. `legacy` is the name under which it will import the package."""

    def __init__(self, module: cst.Module, code: str, legacy: str) -> None:
        super().__init__()
        self.legacy, self.uses_legacy, self._kinds = legacy, False, receivers(code)
        self._trt = {"trt", "tensorrt", *re.findall(r"\bimport[ \t]+tensorrt[ \t]+as[ \t]+(\w+)", code)}
        self._own = set(re.findall(r"\bdef[ \t]+(\w+)", code))
        self._has_parser = re.search(r"\bUffParser\b", code) is not None
        self._has_profiles = PER_PROFILE.search(code) is not None
        is_implicit = self._has_parser or re.search(r"\.execute(?:_async)?\s*\(", code)
        self._sees_batch = "set_binding_shape" in code or (re.search(r"\bexecute\w*_v2\b", code) and not is_implicit)
        assigned = [a for a in m.findall(module, m.Assign([m.AssignTarget(m.Name())])) if isinstance(a, cst.Assign)]
        self._values: dict[str, list[cst.BaseExpression]] = {}
        for assignment in assigned:
            self._values.setdefault(_source(assignment.targets[0].target), []).append(assignment.value)
        self._stores: set[cst.CSTNode] = set()

    def _is(self, node: cst.BaseExpression, *kinds: str) -> bool:
        return any(re.fullmatch(self._kinds[kind], _source(node)) for kind in kinds)

    def _helper(self, name: str) -> cst.Attribute:
        self.uses_legacy = True
        return cst.Attribute(cst.Name(self.legacy), cst.Name(name))

    def _call(self, name: str, *arguments: cst.BaseExpression, **named: cst.BaseExpression) -> cst.Call:
        equal = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
        keywords = [cst.Arg(_enclosed(value), cst.Name(key), equal) for key, value in named.items()]
        return cst.Call(self._helper(name), [*map(cst.Arg, arguments), *keywords])

    def _as_function(self, call: cst.Call, name: str) -> cst.Call:
        """Make the object the first argument. Arguments that began on a new line still do."""
        assert isinstance(call.func, cst.Attribute)
        rest, space = [arg.with_changes(value=_enclosed(arg.value)) for arg in call.args], call.whitespace_before_args
        if not rest:
            return call.with_changes(func=self._helper(name), args=[cst.Arg(call.func.value)])
        comma = cst.Comma(whitespace_after=cst.SimpleWhitespace(" ") if space.empty else space)
        first = cst.Arg(call.func.value, comma=comma)
        return call.with_changes(
            func=self._helper(name), args=[first, *rest], whitespace_before_args=cst.SimpleWhitespace("")
        )

    def visit_AssignTarget(self, node: cst.AssignTarget | cst.AugAssign | cst.AnnAssign | cst.Del) -> None:
        self._stores.update(m.findall(node.target, m.Attribute()))

    visit_AugAssign = visit_AnnAssign = visit_Del = visit_AssignTarget

    def leave_Assign(self, original_node: cst.Assign, updated_node: cst.Assign) -> cst.BaseSmallStatement:
        match updated_node.targets:
            case [cst.AssignTarget(cst.Attribute(holder, cst.Name(name)))] if name in SETTINGS:
                if self._is(holder, "builder", *["config"] * (name == "max_workspace_size")):
                    call = self._call("configure", holder, **{SETTINGS[name]: updated_node.value})
                    return cst.Expr(call, updated_node.semicolon)
        return updated_node

    def leave_Attribute(self, original_node: cst.Attribute, updated_node: cst.Attribute) -> cst.BaseExpression:
        holder, name = updated_node.value, updated_node.attr.value
        if original_node in self._stores:
            return updated_node
        if _source(holder) in self._trt and name in ("UffParser", "UffInputOrder"):
            return _in_place_of(updated_node, self._helper(name))
        if name in RENAMED and (
            _source(holder) in self._trt if name.startswith("Dims") else self._is_bound(holder, name)
        ):
            return updated_node.with_changes(attr=cst.Name(RENAMED[name]))
        if name == "max_batch_size" and self._is(holder, "engine"):
            return _in_place_of(updated_node, self._call("largest_batch", holder))
        if name == "has_implicit_batch_dimension" and self._is(holder, "engine"):
            return _in_place_of(
                updated_node, cst.Name("False") if self._sees_batch else self._call("hides_batch", holder)
            )
        if name in ("platform_has_fast_fp16", "platform_has_fast_int8"):
            return _in_place_of(updated_node, self._call("has_fast", holder, cst.SimpleString(f'"{name[-4:]}"')))
        return updated_node

    def _is_bound(self, holder: cst.BaseExpression, name: str) -> bool:
        """Tell whether a member for bindings is TensorRT's, and means one tensor by one position."""
        is_own = _source(holder) == "self" or (
            name in self._own and not re.search("(?i)engine|context", _source(holder))
        )
        return not is_own and not self._has_profiles

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.BaseExpression:
        call = updated_node
        match call:
            case cst.Call(cst.Name("len"), [cst.Arg(engine, star="")]) if self._is(engine, "engine"):
                if self._is_bound(engine, ""):
                    return _in_place_of(call, cst.Attribute(engine, cst.Name("num_io_tensors")))
            case cst.Call(cst.Name("int"), [_]) if self._is_major(original_node.args[0].value):
                return _in_place_of(call, self._major())
            case cst.Call(cst.Attribute(holder, cst.Name("set_flag")), [cst.Arg(flag)]):
                if _source(flag).endswith("BuilderFlag.FP16"):
                    return _in_place_of(call, self._call("configure", holder, fp16=cst.Name("True")))
            case cst.Call(cst.Attribute(holder, cst.Name(name))) if helper := self._helper_for(holder, name, call.args):
                if helper == "create_network":
                    return _in_place_of(call, self._call(helper, holder))
                return self._as_function(_with_new_keywords(call), helper)
        return call

    def _helper_for(self, holder: cst.BaseExpression, name: str, arguments: Sequence[cst.Arg]) -> str | None:
        if name == "build_cuda_engine" or (
            name == "build_engine" and self._is(holder, "builder") and len(arguments) == 2
        ):
            return "build_engine" if _source(holder) != "self" else None
        if name == "build_serialized_network":
            return "build_plan"
        if name == "create_network":
            is_plain = [_source(argument.value) for argument in arguments] in ([], ["0"])
            return name if self._has_parser and is_plain and self._is(holder, "builder") else None
        if name == "execute":
            return "run" if self._is(holder, "context") and self._is_bound(holder, "") else None
        if name in HELPERS and self._is_bound(holder, name):
            return "tensor_shape" if name == "get_binding_shape" and self._sees_batch else HELPERS[name]
        return None

    def leave_BinaryOperation(
        self, original_node: cst.BinaryOperation, updated_node: cst.BinaryOperation
    ) -> cst.BaseExpression:
        pattern = r"\(*1<<\(*int\)?\([\w.]*NetworkDefinitionCreationFlag\.EXPLICIT_BATCH\)+"
        if re.fullmatch(pattern, "".join(_source(updated_node).split())):
            return _in_place_of(updated_node, self._call("explicit_batch"))
        return updated_node

    def _is_version(self, node: cst.BaseExpression) -> bool:
        return _source(node) in {f"{name}.__version__" for name in self._trt}

    def _is_major(self, node: cst.BaseExpression) -> bool:
        """The first character of "10.3" is no major version, nor is the first number of TensorRT-RTX's."""
        pattern = rf"(?:{'|'.join(self._trt)})\.__version__(?:\[0\]|\[0?:1\]|\.split\(['\"]\.['\"]\)\[0\])"
        return re.fullmatch(pattern, "".join(_source(node).split())) is not None

    def _major(self) -> cst.BaseExpression:
        return cst.Subscript(self._call("version"), [cst.SubscriptElement(cst.Index(cst.Integer("0")))])

    def leave_Comparison(self, original_node: cst.Comparison, updated_node: cst.Comparison) -> cst.BaseExpression:
        """Compare versions as numbers: as text, "10" comes before "7"."""
        sides = [updated_node.left, *(target.comparator for target in updated_node.comparisons)]
        operators = {type(target.operator) for target in updated_node.comparisons}
        others = [side for side in sides if not self._is_major(side) and not self._is_version(side)]
        if len(others) != len(sides) - 1:
            return updated_node
        is_major = any(map(self._is_major, sides))
        if not is_major and operators - {cst.LessThan, cst.LessThanEqual, cst.GreaterThan, cst.GreaterThanEqual}:
            return updated_node
        new = []
        for side in sides:
            if side not in others:
                new.append(self._major() if is_major else self._call("version"))
            elif (numbers := _numbers(side, is_major, operators <= {cst.In, cst.NotIn})) is None:
                return updated_node
            else:
                new.append(numbers)
        targets = [t.with_changes(comparator=side) for t, side in zip(updated_node.comparisons, new[1:], strict=True)]
        return updated_node.with_changes(left=new[0], comparisons=targets)

    def leave_Expr(self, original_node: cst.Expr, updated_node: cst.Expr) -> cst.BaseSmallStatement:
        return cst.Pass(updated_node.semicolon) if self._loads_old_plugin(updated_node.value) else updated_node

    def _loads_old_plugin(self, call: cst.BaseExpression) -> bool:
        """It links a TensorRT that is gone, and its op converts to standard ones."""
        if (
            not isinstance(call, cst.Call)
            or not call.args
            or not re.search(r"\b(CDLL|LoadLibrary)$", _source(call.func))
        ):
            return False
        path = call.args[0].value
        return all(OLD_PLUGIN.search(_source(value)) for value in self._values.get(_source(path), [path]))

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.BaseStatement:
        match original_node.body, updated_node.body, updated_node.trailing_whitespace.comment:
            case [cst.Expr()], [cst.Pass()], None:
                remark = cst.Comment("# FlattenConcat needs no library now.")
                end = updated_node.trailing_whitespace.with_changes(
                    whitespace=cst.SimpleWhitespace("  "), comment=remark
                )
                return updated_node.with_changes(trailing_whitespace=end)
        return updated_node


def _numbers(node: cst.BaseExpression, is_major: bool, is_listed: bool) -> cst.BaseExpression | None:
    """Turn "7" into 7 or (7,), and a list of such into a list."""
    if is_listed and isinstance(node, cst.List | cst.Tuple | cst.Set):
        values = [_numbers(element.value, is_major, False) for element in node.elements]
        elements = [element.with_changes(value=value) for element, value in zip(node.elements, values, strict=True)]
        return node.with_changes(elements=elements) if all(values) else None
    if is_listed or not re.fullmatch(r"[0-9]+" if is_major else r"[0-9]+(\.[0-9]+)*", text := _text(node) or ""):
        return None
    return cst.parse_expression(str(int(text) if is_major else tuple(map(int, text.split(".")))))


def _with_new_keywords(call: cst.Call) -> cst.Call:
    """The first parameter of the calls for one binding was `index` or `name`."""
    if len(call.args) == 1 and m.matches(call.args[0], m.Arg(keyword=m.Name("index") | m.Name("name"))):
        return call.with_changes(args=[call.args[0].with_changes(keyword=None, equal=cst.MaybeSentinel.DEFAULT)])
    return call


def _enclosed(value: cst.BaseExpression) -> cst.BaseExpression:
    needs = isinstance(value, cst.Tuple | cst.GeneratorExp | cst.Yield) and not value.lpar
    return value.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()]) if needs else value


def _in_place_of(old: cst.BaseExpression, new: cst.BaseExpression) -> cst.BaseExpression:
    return new.with_changes(lpar=old.lpar, rpar=old.rpar)
