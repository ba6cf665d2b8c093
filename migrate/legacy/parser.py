"""`trt.UffParser`: convert and prove the model, leave its bundle, and fill a TensorRT network from the ONNX."""

from __future__ import annotations

import enum
import hashlib
import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from migrate.bundle.folder import Bundle
from migrate.bundle.result import Result
from migrate.commands.convert import convert
from migrate.errors import ConversionError, InputError, MigrateError, MismatchError, printable
from migrate.frontends.detect import detect
from migrate.frontends.model import engine_name
from migrate.frontends.uff.graph import REGISTERED_ORDER
from migrate.legacy import references
from migrate.legacy.command import bundle_for
from migrate.legacy.library import owner
from migrate.legacy.networks import Settings, settings_of
from migrate.legacy.request import Request, frozen_graph
from migrate.runtime.backends.installed import target_of
from migrate.runtime.backends.rtx import TF32_VARIABLE
from migrate.versions import require_converter

_log = logging.getLogger("migrate")
_parsers: WeakKeyDictionary[Any, UffParser] = WeakKeyDictionary()
"""A network keeps its parser alive, which holds the weights."""


class UffInputOrder(enum.IntEnum):
    NCHW = 0
    NHWC = 1
    NC = 2


class UffParser:
    """The old parser's calls. The network gets a batch axis.

    Args:
        batch_size: A batch of exactly this size, for which the builder needs no optimisation profile.
        max_batch_size: Batches of 1 up to this size. `build_plan` and `build_engine` add the profile.
        data: Real inputs for the proof and for fp16 and INT8, as for `migrate.convert`, in the registered shapes.
        bundle: The bundle's folder. By default it is NAME-script-trt, beside NAME.uff.
        options: The others of `migrate.convert`.
    """

    def __init__(
        self,
        batch_size: int | None = None,
        *,
        max_batch_size: int | None = None,
        data: Any = None,
        bundle: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        if batch_size is not None and max_batch_size is not None:
            raise InputError("batch_size and max_batch_size contradict each other.", "Leave one out.")
        self.error: MigrateError | None = None
        """Why the last parse returned False."""
        self.result: Result | None = None
        """The bundle and its verdict, after the parse and again after the build."""
        self.parsed: Bundle | None = None
        """What the network was filled from."""
        self.plugins = options.get("plugins", ())
        self._fixed, self._largest, self._folder = batch_size, max_batch_size, bundle
        self._options = {"data": data, **options}
        self._inputs: dict[str, tuple[tuple[int, ...], UffInputOrder]] = {}
        self._outputs: list[str] = []
        self._held: list[Any] = []
        self._content: bytes | None = None
        self._made: tuple[Request, Bundle] | None = None

    def __enter__(self) -> UffParser:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def register_input(self, name: str, shape: Iterable[int], order: int = UffInputOrder.NCHW) -> bool:
        """The shape has no batch axis. With NCHW the engine takes planar images, even if the graph is NHWC."""
        self._inputs[engine_name(name)] = tuple(map(int, shape)), UffInputOrder(int(order))
        return True

    def register_output(self, name: str) -> bool:
        self._outputs.append(name)
        return True

    def parse(self, file: str | os.PathLike[str], network: Any, weights_type: Any = None) -> bool:
        """`file` is a UFF file, or the bundle that `trt-migrate convert-to-uff` wrote in its place."""
        path = Path(file)
        return self._parse(
            path if path.exists() or not bundle_for(path).is_dir() else bundle_for(path), network, weights_type
        )

    def parse_buffer(self, buffer: bytes, network: Any, weights_type: Any = None) -> bool:
        return self._parse(bytes(buffer), network, weights_type)

    def _parse(self, source: Path | bytes, network: Any, weights_type: Any) -> bool:
        trt, _parsers[network] = owner(network), self
        self.error, self.result, self.parsed, self._target = None, None, None, target_of(trt)
        self._has_half_weights = getattr(weights_type, "name", "") == "HALF"
        try:
            if self._target.is_weakly_typed and network.has_implicit_batch_dimension:
                raise InputError(
                    "the network has no batch axis.", "Make it with migrate.legacy.create_network(builder)."
                )
            self._open(source)
            self.parsed = self.settle(settings_of(network))
            self._fill(trt, network, self.parsed)
            self._filled = _outline(network)
        except MigrateError as error:
            self.error = error
            _log.error("UffParser: %s", error)
        return self.error is None

    def is_untouched(self, network: Any) -> bool:
        """Tell whether the network holds what was parsed into it, and nothing else."""
        return self._was_empty and _outline(network) == self._filled

    def announce(self, result: Result) -> None:
        earlier, self.result = self.result, result
        for warning in (warning for warning in result.warnings if not earlier or warning not in earlier.warnings):
            _log.warning("UffParser: %s", printable(warning))
        if not earlier or earlier.verdict != result.verdict:
            print(printable(f"UffParser: {result.verdict}. Bundle: {result.path}"), file=sys.stderr)

    def request(self, settings: Settings) -> Request:
        shapes = {name: shape for name, (shape, _) in self._inputs.items()}
        largest = self._fixed or self._largest or settings.batch or 1
        precision = self._options.get("precision", "fp16" if settings.fp16 or self._has_half_weights else "fp32")
        return Request(shapes, tuple(self._outputs), self._fixed or 1, largest, precision)

    def settle(self, settings: Settings) -> Bundle:
        """Return a bundle that suits the builder's settings. A script may make them before or after it parses."""
        request = self.request(settings)
        if self._content is None:
            if (ready := self._ready_made(request)) is not None:
                return ready
        elif self._made is not None and self._made[0] == request:
            bundle = self._made[1]
            if bundle.model_hash() == bundle.report.onnx_sha256:  # Another parser may have replaced it.
                return bundle
        self.announce(result := self._convert(request))
        self._made = request, Bundle.open(result.path.absolute())
        return self._made[1]

    def _open(self, source: Path | bytes) -> None:
        """Read the file now: a script may delete it before it builds."""
        self._source, self._content, self._made = source, None, None
        if isinstance(source, bytes):
            self._read(source)
        elif not source.is_dir():
            if not (kind := detect(source)[0]).startswith("uff"):
                raise InputError(f"{source} is not a UFF file.", "`migrate.convert` takes it as it is.")
            self._read(source, is_text=kind == "uff_text")

    def _read(self, source: Path | bytes, is_text: bool = False) -> None:
        """Write the registered orders into the file's inputs, so that none has to be deduced."""
        require_converter()
        from migrate.frontends.uff.file import read_message

        meta = read_message(source, is_text)
        self._reference = references.recall(source if isinstance(source, bytes) else source.read_bytes())
        for node in (node for graph in meta.graphs for node in graph.nodes if node.id in self._inputs):
            node.fields[REGISTERED_ORDER].s = self._inputs[node.id][1].name
        self._content = meta.SerializeToString(deterministic=True)

    def _ready_made(self, request: Request) -> Bundle | None:
        """Return the bundle that stands for the file. If it does not suit the script, read its frozen graph instead."""
        assert isinstance(self._source, Path)
        bundle = Bundle.open(self._source)
        if bundle.report.failed or bundle.model_hash() != bundle.report.onnx_sha256:
            raise InputError(f"{bundle.path} does not hold a proven model.", "Convert the model again.")
        misfit = request.misfit(bundle)
        if self._options["data"] is not None:
            misfit = InputError(f"{bundle.path} is converted already.", "Give the samples to --data, not to UffParser.")
        if misfit is None:
            if self.result is None:
                self.announce(Result(bundle.path, bundle.report))
            return bundle
        if (frozen := frozen_graph(bundle)) is None:
            raise misfit
        require_converter()
        from migrate.legacy import uff

        self._read(uff.from_tensorflow(frozen, [spec.source for spec in bundle.report.outputs if spec.source]))
        return None

    def _convert(self, request: Request) -> Result:
        options = {**request.options(), "target": self._target.name, **self._options, "build": False}
        if self._reference is not None and "reference" not in options:
            try:
                return convert(self._content, self._destination(), reference=self._reference, **options)
            except MismatchError as error:
                error.args = (f"{error}\n  If the script means to change the model, write UffParser(reference=None).",)
                raise
            except InputError as error:
                result = convert(self._content, self._destination(), **options)
                _log.warning("UffParser: TensorFlow cannot be the reference: %s", printable(str(error)))
                return result
        return convert(self._content, self._destination(), **options)

    def _destination(self) -> Path:
        """The name is not `convert`'s default one, whose bundle may have been made with more care."""
        if self._folder is not None:
            return Path(self._folder)
        if isinstance(self._source, bytes):
            return Path(f"uff-{hashlib.sha256(self._source).hexdigest()[:8]}-script-trt")
        stem = self._source.name.removesuffix("-trt") if self._source.is_dir() else self._source.stem
        return (self._source.parent if os.access(self._source.parent, os.W_OK) else Path()) / f"{stem}-script-trt"

    def _fill(self, trt: Any, network: Any, bundle: Bundle) -> None:
        logger, self._was_empty = trt.Logger(trt.Logger.ERROR), not network.num_layers
        parser = trt.OnnxParser(network, logger)
        self._held += [logger, parser]
        if not parser.parse_from_file(str(bundle.onnx_path)):
            complaints = [str(parser.get_error(index)) for index in range(parser.num_errors)]
            raise ConversionError("TensorRT does not accept the model.", *complaints[:3])
        is_weak = hasattr(trt.BuilderFlag, "FP16") and not self._target.is_weakly_typed and not network.flags
        if is_weak and bundle.report.precision not in ("fp32", "tf32"):
            _log.warning("UffParser: this network ignores the model's types. Make it with legacy.create_network.")
        if self._target.is_rtx and os.environ.get(TF32_VARIABLE) != "0":
            _log.warning("UffParser: set %s=0, or TensorRT-RTX computes in TF32, which is unsteady.", TF32_VARIABLE)


def parser_of(network: Any) -> UffParser | None:
    return _parsers.get(network)


def _outline(network: Any) -> list[Any]:
    """Return what scripts change in a network: its layers, their precisions, and its inputs and outputs."""
    ends = (*map(network.get_input, range(network.num_inputs)), *map(network.get_output, range(network.num_outputs)))
    layers = map(network.get_layer, range(network.num_layers))
    return [
        *((end.name, end.dtype, tuple(end.shape), end.allowed_formats) for end in ends),
        *((layer.name, getattr(layer, "precision_is_set", False), getattr(layer, "axes", None)) for layer in layers),
    ]
