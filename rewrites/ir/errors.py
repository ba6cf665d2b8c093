"""The ways in which building a graph can fail without a bug."""


class UnsupportedError(Exception):
    """A valid computation that cannot be converted. The message is shown to users."""


class ShapeError(UnsupportedError):
    """The shapes or types of an op's inputs do not fit together."""


class NodeError(UnsupportedError):
    """An UnsupportedError that knows the node of the original model at which it arose."""

    def __init__(self, node: str, reason: str) -> None:
        super().__init__(f"at {node!r}, {reason}")
        self.node, self.reason = node, reason
