"""`trt.UffParser`: convert and prove the model, then fill a TensorRT network from the ONNX."""

from __future__ import annotations

import enum
import importlib
import logging
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from migrate.bundle.folder import Bundle
from migrate.commands.convert import convert
from migrate.errors import ConversionError, InputError, MigrateError
from migrate.frontends.detect import detect
from migrate.frontends.model import engine_name
from migrate.frontends.uff.graph import REGISTERED_ORDER
from migrate.legacy.command import bundle_for
from migrate.runtime.backends.installed import target_of

_log = logging.getLogger("migrate")


class UffInputOrder(enum.IntEnum):
    NCHW = 0
    NHWC = 1
    NC = 2


class UffParser:
    """Keep it until the engine is built: it holds the weights.

    The network has a batch axis now, of `batch_size`. Further options are those of `migrate.convert`.
    """

    def __init__(self, batch_size: int = 1, **options: Any) -> None:
        self.error: MigrateError | None = None
        """Why the last parse returned False."""
        self._batch_size, self._options = batch_size, options
        self._inputs: dict[str, tuple[tuple[int, ...], UffInputOrder]] = {}
        self._outputs: list[str] = []
        self._held: list[Any] = []

    def __enter__(self) -> UffParser:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def register_input(self, name: str, shape: Iterable[int], order: int = UffInputOrder.NCHW) -> bool:
        """The shape has no batch axis. With NCHW the engine takes planar images, even if the graph is NHWC."""
        self._inputs[engine_name(name)] = (self._batch_size, *map(int, shape)), UffInputOrder(int(order))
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
        self.error, trt = None, importlib.import_module(type(network).__module__)
        try:
            if isinstance(source, Path) and source.is_dir():
                self._fill(trt, network, self._checked(Bundle.open(source)))
                return True
            options = {"precision": "fp16"} if getattr(weights_type, "name", "") == "HALF" else {}
            options["target"] = target_of(trt).name
            with tempfile.TemporaryDirectory() as folder:
                shapes = {name: shape for name, (shape, _) in self._inputs.items()}
                settings: dict[str, Any] = {"inputs": shapes, "outputs": self._outputs, **options, **self._options}
                result = convert(self._with_orders(source), Path(folder, "bundle"), **{**settings, "build": False})
                for warning in result.warnings:
                    _log.warning("UffParser: %s", warning)
                self._fill(trt, network, Bundle.open(result.path))
        except MigrateError as error:
            self.error = error
            _log.error("UffParser: %s", error)
        return self.error is None

    def _with_orders(self, source: Path | bytes) -> bytes:
        """Return the file with the registered orders written into its inputs, so that none has to be deduced."""
        from migrate.frontends.uff.file import read_message

        kind = detect(source)[0] if isinstance(source, Path) else "uff"
        if not kind.startswith("uff"):
            raise InputError(f"{source!s} is not a UFF file.", "`migrate.convert` takes it as it is.")
        meta = read_message(source, kind == "uff_text")
        for node in (node for graph in meta.graphs for node in graph.nodes if node.id in self._inputs):
            node.fields[REGISTERED_ORDER].s = self._inputs[node.id][1].name
        return bytes(meta.SerializeToString(deterministic=True))

    def _checked(self, bundle: Bundle) -> Bundle:
        """Return the bundle, if its inputs and outputs are those that the script has registered."""
        report = bundle.report
        if report.failed or bundle.model_hash() != report.onnx_sha256:
            raise InputError(f"{bundle.path} does not hold a proven model.", "Convert the model again.")
        shapes = {spec.name: tuple(spec.shape) for spec in report.inputs}
        for name, (shape, _) in self._inputs.items():
            if (
                name not in shapes
                or [s for s in shapes[name][1:] if s != 1] != [s for s in shape[1:] if s != 1]
                or shapes[name][0] not in (-1, shape[0])
            ):
                raise InputError(
                    f"the script registers {name!r} as {list(shape)}, and {bundle.path} takes {shapes}.",
                    "Convert again with --input and --io-layout to match.",
                )
        outputs = [spec.name for spec in report.outputs]
        for name in map(engine_name, self._outputs):
            if name not in outputs and not name.startswith("MarkOutput_"):
                raise InputError(f"{bundle.path} gives {outputs}, not {name!r}.", "Convert again with -O.")
        return bundle

    def _fill(self, trt: Any, network: Any, bundle: Bundle) -> None:
        logger = trt.Logger(trt.Logger.ERROR)
        parser = trt.OnnxParser(network, logger)
        self._held += [logger, parser]
        if not parser.parse_from_file(str(bundle.onnx_path)):
            complaints = [str(parser.get_error(index)) for index in range(parser.num_errors)]
            raise ConversionError("TensorRT does not accept the model.", *complaints[:3])
        if target_of(trt).is_rtx and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0":
            _log.warning("UffParser: set NVIDIA_TF32_OVERRIDE=0, or TensorRT-RTX computes in TF32, which is unsteady.")
