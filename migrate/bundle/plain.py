"""Turn named tuples into JSON's types and back. A board has no library for it."""

from typing import Any, Mapping, Sequence, Union


def to_plain(value: Any) -> Any:
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, Mapping):
        return {key: to_plain(item) for key, item in value.items()}
    return list(map(to_plain, value)) if isinstance(value, (list, tuple)) else value


def from_plain(kind: Any, value: Any) -> Any:
    """Unknown keys are ignored, and a wrong type raises TypeError."""
    origin = getattr(kind, "__origin__", None)
    if kind is Any:
        return value
    if origin is Union:
        return None if value is None else from_plain(kind.__args__[0], value)
    if hasattr(kind, "_fields") and isinstance(value, dict):
        return kind(**{key: from_plain(kind.__annotations__[key], value[key]) for key in value if key in kind._fields})
    if origin and issubclass(origin, Mapping) and isinstance(value, dict):
        return {key: from_plain(kind.__args__[1], item) for key, item in value.items()}
    if origin and issubclass(origin, Sequence) and isinstance(value, list):
        return [from_plain(kind.__args__[0], item) for item in value]
    if origin or not isinstance(value, (int, float) if kind is float else kind):
        raise TypeError(f"{str(value)[:40]!r} stands where a {getattr(kind, '__name__', kind)} belongs")
    return value
