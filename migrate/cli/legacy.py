"""The commands for those who come from the UFF flow."""

from __future__ import annotations

import itertools
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from migrate.cli.shared import build_flags, proof_flags, running
from migrate.errors import InputError
from migrate.options import IO_LAYOUTS, PRECISIONS, Options, parse_pins
from migrate.targets import Target

if TYPE_CHECKING:
    from migrate.cli.terminal import Terminal
    from migrate.legacy.scanning.search import Finding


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
@click.option("--fix", is_flag=True, help="Rewrite Python, shell lines and DeepStream configs, and list what is left.")
@click.option("--diff", is_flag=True, help="Print what --fix would change, as a patch, and change nothing.")
@click.option("--check", is_flag=True, help="Exit 1 if there are findings, or with --fix if any are left.")
@click.option("--target", metavar="NAME", help="List only what this TensorRT or JetPack lacks.  [default: the newest]")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON on standard output.")
def scan(path: str, fix: bool, diff: bool, check: bool, target: str | None, as_json: bool) -> None:
    """List what TensorRT has removed in PATH's sources, scripts and DeepStream configs. Nothing is run."""
    from migrate.legacy.scanning import fixing, search

    with running(as_json, False) as terminal:
        chosen = None if target is None else Target.parse(target)
        newest = 99 if chosen is None or chosen.is_rtx else chosen.version[0]
        sources = search.sources(root := Path(path), terminal.progress)
        changes = fixing.changes(root, sources, terminal.progress) if fix or diff else []
        written = {} if diff else {change.old: change for change in changes}
        for change in written.values():
            change.write()
        current = [written[source].new if source in written else source for source in sources]
        findings = [item for source in current for item in search.findings_in(source) if int(item.gone_in) <= newest]
        patch = b"".join(change.diff() for change in changes) if diff else b""
        if as_json:
            changed = {"changed": [str(source.path) for source in written], "diff": patch.decode(errors="replace")}
            terminal.line(json.dumps({"format_version": 1, "findings": list(map(vars, findings)), **changed}, indent=1))
        elif diff:
            _print_patch(terminal, patch)
            terminal.progress("note", f"--fix would change {len(changes)} file(s).")
        else:
            for change in changes:
                terminal.line(f"Rewrote {change.old.path}")
                for command in change.commands():
                    terminal.line(f"  Now run, in its folder:  {command}")
            _print_findings(terminal, findings, fix)
    if check and any(item.line for item in findings):  # A .uff file may stay: it can be the model's only source.
        sys.exit(1)


def _print_patch(terminal: Terminal, patch: bytes) -> None:
    if terminal.out.is_terminal:
        for line in patch.decode(errors="replace").splitlines():
            terminal.line(line, {"+": "green", "-": "red", "@": "cyan"}.get(line[:1]))
    else:
        click.echo(patch, nl=False)


def _print_findings(terminal: Terminal, findings: Sequence[Finding], is_fixed: bool) -> None:
    for (file, line), group in itertools.groupby(findings, lambda item: (item.file, item.line)):
        for item in (items := list(group)):
            place = f"{file}:{line}" if line else file
            terminal.line(f"{place}: {item.found} (gone in TensorRT {item.gone_in}): {item.replacement}")
        if (lines := items[0].lines) is not None:
            terminal.line("\n".join(f"    + {text}" for text in lines) or "    Delete the statement.")
    count = f"\n{len(findings)} finding(s) in {len({item.file for item in findings})} file(s)"
    if not findings:
        terminal.line("Nothing removed is used.")
    else:
        terminal.line(f"{count} are left." if is_fixed else f"{count}. --diff shows what --fix can rewrite.")
