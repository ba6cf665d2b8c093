"""The two ways in which building a graph can fail without a bug."""


class UnsupportedError(Exception):
    """A valid computation that has no form here. The message is shown to users."""


class ShapeError(UnsupportedError):
    """The shapes or types of an op's inputs do not fit together."""
