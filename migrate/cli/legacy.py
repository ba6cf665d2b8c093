"""The commands for those who come from the UFF flow."""

from __future__ import annotations

import json
import os
from typing import Any

import click

from migrate.cli.shared import build_flags, proof_flags, running
from migrate.errors import InputError
from migrate.options import IO_LAYOUTS, PRECISIONS, Options, parse_pins


@click.command("convert-to-uff", context_settings={"ignore_unknown_options": True})
@click.argument("words", nargs=-1, type=click.UNPROCESSED, metavar="FROZEN_GRAPH")
@click.option("--input-file", hidden=True)
@click.option("-o", "--output", metavar="NAME.uff", help="The bundle is NAME-trt.  [default: beside the graph]")
@click.option("-O", "--output-node", multiple=True, metavar="NODE", help="A name, or a position in -l. Repeatable.")
@click.option("-I", "--input-node", multiple=True, metavar="NODE,NEW_NAME,DTYPE,SIZES", help="Cut there. Repeatable.")
@click.option("-p", "--preprocessor", metavar="CONFIG.py", help="Run this file's preprocess(dynamic_graph).")
@click.option("-l", "--list-nodes", is_flag=True, help="List the nodes, and convert nothing.")
@click.option("-t", "--text", is_flag=True, help="Accepted. The bundle's report.html takes the place of the dump.")
@click.option("--write_preprocessed", "--write-preprocessed", is_flag=True, help="Also write NAME_preprocessed.pb.")
@click.option("-q", "--quiet", is_flag=True, help="Show only warnings and the result.")
@click.option("-d", "--debug", is_flag=True, help="Show the logs of TensorFlow and the other libraries.")
@click.option(
    "--input", "inputs", multiple=True, metavar="NAME=SHAPE", help="What register_input gave, with the batch."
)
@click.option("--set", "pins", multiple=True, metavar="NAME=VALUE", help="As for convert.")
@click.option("--data", metavar="PATH", help="As for convert.")
@click.option("--precision", type=click.Choice(PRECISIONS, case_sensitive=False), default=Options.precision)
@click.option("--io-layout", type=click.Choice(IO_LAYOUTS, case_sensitive=False), default="uff", show_default=True)
@click.option("--target", metavar="NAME", help="As for convert.")
@click.option("--plugin", "plugins", multiple=True, metavar="LIBRARY", help="As for convert.")
@click.option("--no-build", "build", is_flag=True, flag_value=False, default=True, help="As for convert.")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON on standard output.")
@build_flags
@proof_flags
def convert_to_uff(
    words: tuple[str, ...],
    input_file: str | None,
    list_nodes: bool,
    text: bool,
    quiet: bool,
    debug: bool,
    pins: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Take the arguments of the old convert-to-uff, and write a bundle."""
    from migrate.legacy import command

    with running(as_json, debug) as terminal:
        rest = list(words[1:] if words[:1] == ("tensorflow",) else words)
        if input_file is None:
            plain = [word for word in rest if not word.startswith("-")]
            if not plain:
                raise InputError("no frozen graph is named.", "Write:  trt-migrate convert-to-uff frozen.pb")
            rest.remove(input_file := next(filter(os.path.exists, plain), plain[0]))
        if rest:
            terminal.progress("warning", f"Ignored, as the old command did: {' '.join(rest)}")
        if list_nodes:
            terminal.line("\n".join(command.list_nodes(input_file, options["preprocessor"])))
            return

        def progress(kind: str, remark: str) -> None:
            if kind == "warning" or not quiet:
                terminal.progress(kind, remark)

        if text:
            progress("note", "-t writes no dump: report.html lists the ops, and Netron opens model.onnx.")
        terminal.result(
            command.convert_to_uff(input_file, pins=parse_pins(pins), progress=progress, **options), as_json
        )


@click.command()
@click.argument("path")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON on standard output.")
def scan(path: str, as_json: bool) -> None:
    """List what TensorRT has removed in PATH's sources, scripts and DeepStream configs. Nothing is run."""
    from migrate.legacy.scanning import search

    with running(as_json, False) as terminal:
        findings = search.scan(path, progress=terminal.progress)
        if as_json:
            terminal.line(json.dumps({"format_version": 1, "findings": list(map(vars, findings))}, indent=1))
            return
        for item in findings:
            place = f"{item.file}:{item.line}" if item.line else item.file
            terminal.line(f"{place}: {item.found} (gone in TensorRT {item.gone_in}): {item.replacement}")
        files = len({item.file for item in findings})
        terminal.line(f"\n{len(findings)} finding(s) in {files} file(s)." if findings else "Nothing removed is used.")
