"""The commands that read a model."""

from __future__ import annotations

from typing import Any

import click

import migrate
from migrate.cli.shared import build_flags, flags, output_flags, proof_flags, running
from migrate.options import IO_LAYOUTS, PRECISIONS, Options, parse_pins

model_flags = flags(
    click.argument("model"),
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="NAME[=SHAPE]",
        help="A tensor to feed; the graph is cut there. SHAPE is 1x224x224x3, or a range MIN..[OPT..]MAX. "
        "Repeatable; several ranges for one name become optimisation profiles.",
    ),
    click.option("--output", "outputs", multiple=True, metavar="NAME", help="A tensor to compute. Repeatable."),
    click.option(
        "--set", "pins", multiple=True, metavar="NAME=VALUE", help="Pin a tensor to a JSON value. Repeatable."
    ),
    click.option("--signature", metavar="KEY", help="Which signature of a SavedModel to use."),
    click.option("--allow-code", is_flag=True, help="Let the model run code that is stored in it."),
)


@click.command()
@model_flags
@click.option("-o", "--output-dir", metavar="DIR", help="The bundle's folder.  [default: NAME-trt]")
@click.option(
    "--data", metavar="PATH", help="Real inputs: .npz by input name, .npy, or a folder of these or of images."
)
@click.option("--pixel-range", type=float, nargs=2, metavar="LOW HIGH", help="What black and white become in images.")
@click.option(
    "--preprocess",
    metavar="WORDS",
    help='How an image becomes the input, as in "bgr mean=104,117,123 letterbox", or FILE.py:FUNCTION. It is stored.',
)
@click.option("--calibration-samples", type=int, metavar="N", help="How many samples INT8 is calibrated on.")
@click.option(
    "--precision", type=click.Choice(PRECISIONS, case_sensitive=False), default=Options.precision, show_default=True
)
@click.option("--finite", is_flag=True, help="No input ever holds NaN or infinity. That allows faster variants.")
@click.option(
    "--io-layout",
    type=click.Choice(IO_LAYOUTS, case_sensitive=False),
    default=Options.io_layout,
    show_default=True,
    help="nchw: channels-last inputs and outputs become channels-first. uff: only the inputs do.",
)
@click.option(
    "--target", metavar="NAME", help="The TensorRT (8.2) or JetPack (jetpack-4.6.1) that the model must suit."
)
@click.option("--reference", metavar="MODEL", help="For a .uff file: the frozen graph to prove it against.")
@click.option(
    "--plugin", "plugins", multiple=True, metavar="LIBRARY", help="For a .uff file: keep its own plugins. Repeatable."
)
@click.option(
    "--plugin-output",
    "plugin_outputs",
    multiple=True,
    metavar="NODE[:INDEX]=SHAPE[:TYPE]",
    help="The shape and type of an output of a kept plugin, as in nms:1=1x100:int32. Repeatable.",
)
@click.option(
    "--no-build", "build", is_flag=True, flag_value=False, default=True, help="Stop after the ONNX model is proven."
)
@build_flags
@proof_flags
@output_flags
def convert(model: str, pins: tuple[str, ...], as_json: bool, verbose: bool, **options: Any) -> None:
    """Convert MODEL, build the engine and prove it."""
    with running(as_json, verbose) as terminal:
        result = migrate.convert(model, pins=parse_pins(pins), progress=terminal.progress, **options)
        terminal.result(result, as_json)


@click.command()
@model_flags
@output_flags
def inspect(model: str, pins: tuple[str, ...], as_json: bool, verbose: bool, **options: Any) -> None:
    """Show MODEL's likely inputs and outputs, what will not convert, and the command to run."""
    with running(as_json, verbose) as terminal:
        terminal.inspection(
            migrate.inspect(model, pins=parse_pins(pins), progress=terminal.progress, **options), as_json
        )
