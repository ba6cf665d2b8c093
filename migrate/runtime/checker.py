"""Build this bundle's engine with the TensorRT that is installed here, and validate it against the stored outputs.

    python3 check.py                  build and time each variant, and write the fastest that matches to target.engine
    python3 check.py --engine FILE    validate an engine that was built otherwise, such as by trtexec.sh
    python3 check.py --against FILE   also build the old engine from its .uff file, and compare the two; write nothing

It needs Python 3.6, NumPy and TensorRT 8.2 or later, and no install of trt-migrate.
Exit status: 0 the engine matches; 1 its values differ; 2 bad input; 3 cannot build or run.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Optional, Sequence, TextIO

from migrate.bundle import integrity
from migrate.bundle.folder import BOARD_ENGINE, Bundle
from migrate.bundle.report import EngineRecord
from migrate.bundle.verdict import judged
from migrate.errors import ConversionError, InputError, MigrateError, printable
from migrate.events import Log
from migrate.runtime import selection, witness
from migrate.runtime.backends.installed import machine
from migrate.runtime.plugins import check_plugins
from migrate.runtime.proof import Settings


def check(options: argparse.Namespace, log: Log) -> str:
    bundle = Bundle.open(options.bundle).usable()
    if options.against is not None:
        witness.require_uff(options.against)
        if options.engine is None and (bundle.path / BOARD_ENGINE).is_file():
            options.engine = bundle.path / BOARD_ENGINE
    report, own = bundle.report, options.engine is None
    keeps = own and options.against is None
    workspace = options.workspace << 20 if options.workspace else report.workspace
    settings = Settings.checked(report.criteria, options.runs, options.rtol, options.atol, workspace, options.plugin)
    settings = settings._replace(timings=settings.timings[::-1] if options.against is None else (), quick=options.quick)
    if not own and not options.engine.is_file():
        raise InputError(f"there is no engine at {options.engine}.", "Check the path.")
    integrity.require_discriminating(bundle, settings.criteria, log, with_probes=own)
    bundle, here = integrity.without_stale_proof(bundle, log) if own else bundle, machine()
    if here.gpu is None:
        raise ConversionError("there is no GPU or no NVIDIA driver here.", "Run this on the machine with the GPU.")
    check_plugins(report, settings.plugins)
    if own and here.target.name in report.unsafe_on:
        raise ConversionError(selection.unsafe(here))
    if own:
        _say(f"Building with {here.library}. On a small board this takes minutes.", sys.stderr)
        with tempfile.TemporaryDirectory(prefix=".check.partial-", dir=str(bundle.path) if keeps else None) as scratch:
            result = selection.select(bundle, here, settings, Path(scratch, BOARD_ENGINE), log)
            if result.error is None and keeps:
                Path(scratch, BOARD_ENGINE).replace(bundle.path / BOARD_ENGINE)
    else:
        given = selection.EngineResult(EngineRecord(here.library, sha256=""), selection.default_variant(report))
        result = selection.examine(bundle, given, options.engine, here, settings, with_probes=False)
    if result.error is not None:
        raise result.error
    selection.announce(result, log)
    report = judged(selection.with_engine(bundle.report, result))
    lines = [f"{report.verdict}, with {here.library}."]
    lines += [f"Latency: {result.median:.3g} ms"] * bool(result.median)
    if options.against is not None:
        old = witness.examine(Bundle(bundle.path, report), options.against, settings)
        lines += [*old.lines, old.verdict]
    return "\n".join([*lines, f"Engine: {bundle.path / BOARD_ENGINE}"] if keeps else lines)


def _say(text: str, stream: TextIO) -> None:
    print(printable(text).encode("ascii", "backslashreplace").decode(), file=stream, flush=True)


def main(bundle: str, arguments: Optional[Sequence[str]] = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", nargs="?", default=bundle, help="default: this file's folder")
    parser.add_argument("--engine", type=Path, metavar="FILE", help="validate this engine instead of building one")
    parser.add_argument("--against", type=Path, metavar="FILE", help="the .uff file of the old engine (TensorRT 8)")
    parser.add_argument("--quick", action="store_true", help="build sooner, and get a slower engine")
    parser.add_argument("--runs", type=int, default=20, help="runs on each sample (default: 20)")
    parser.add_argument("--rtol", type=float, help="allowed error, as a share of each value")
    parser.add_argument("--atol", type=float, help="allowed error, as a share of the output's largest value")
    parser.add_argument("--workspace", type=int, metavar="MIB", help="the most scratch memory that the engine may use")
    parser.add_argument("--plugin", action="append", default=[], metavar="LIBRARY", help="a plugin library to load")
    options = parser.parse_args(arguments)
    if (options.workspace or 0) < 0:
        parser.error("--workspace must be at least 1")
    log = Log(lambda kind, text: None if kind == "stage" else _say(f"{kind.capitalize()}: {text}", sys.stderr))
    try:
        _say(check(options, log), sys.stdout)
    except (MigrateError, OSError) as error:
        _say(f"Error: {error}", sys.stderr)
        return getattr(error, "exit_status", 2)
    except KeyboardInterrupt:
        return 130
    return 0
