"""Which names in a Python file hold a builder, its config, an engine or a context.

`max_batch_size` and `execute` are common words, so they count only on these.
"""

from __future__ import annotations

import re

NAME = r"(?<![\w.])([A-Za-z_][\w.]{0,200})"
ARGUMENTS = r"\((?:[^()]|\([^()]*\)){0,500}\)"
SIGNS = {
    "builder": (r"(?:trt|tensorrt)\.Builder", "create_network|create_builder_config|build_cuda_engine", "builder"),
    "config": ("create_builder_config", "set_flag|add_optimization_profile|int8_calibrator", "builder_?config"),
    "engine": (
        "deserialize_cuda_engine|build_cuda_engine",
        "create_execution_context|binding_is_input|get_binding_(?:name|index|dtype)|num_bindings",
        "engine",
    ),
    "context": ("create_execution_context", "execute_async(?:_v2)?|set_binding_shape", "context|ctx"),
}
"""For each kind: the calls that return one, the members that only it has, and how its name tends to end."""


def receivers(code: str) -> dict[str, str]:
    """Return a pattern for each kind, given a file's code without comments and strings."""
    patterns = {}
    # A name that holds an object of the user's own class, as in builder = EngineBuilder(), is none of these.
    own = re.findall(rf"{NAME}[ \t]*=[ \t]*(?!trt\.|tensorrt\.|Builder\b)(?:\w+\.)*[A-Z]\w*\(", code)
    not_own = "".join(rf"(?<!(?<![\w.]){re.escape(name)})" for name in sorted(set(own)))
    for kind, (makers, members, ending) in SIGNS.items():
        call = rf"(?:{makers})\s*"
        names = {
            *re.findall(rf"{NAME}[ \t]*=[ \t]*[\w.()]{{0,200}}?\b{call}\(", code),
            *re.findall(rf"\b{call}{ARGUMENTS}\s*as\s+([\w.]+)", code),
            *re.findall(rf"{NAME}\.(?:{members})\b", code),
        }
        if kind == "config":
            names |= set(re.findall(r"\bbuild_(?:engine|serialized_network)\(\s*[\w.]+,\s*(?:config=)?([\w.]+)", code))
        known = [re.escape(name) for name in sorted(names - {"self", "legacy", "None"})]
        either = "|".join([*known, rf"[\w.]{{0,200}}(?i:{ending})"])
        patterns[kind] = rf"(?<![\w.])(?:{either}){not_own}"
    return patterns
