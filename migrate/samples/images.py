"""Read image files of any depth and mode as arrays from 0 (black) to 1 (white)."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from migrate.bundle.report import Preprocessing
from migrate.errors import InputError, first_line

SUFFIXES = tuple(".jpg .jpeg .jfif .png .bmp .webp .tif .tiff .ppm .pgm .pbm .pnm .pfm .gif .jp2 .avif .tga".split())
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "GIF", "JPEG2000", "AVIF", "TGA")
"""Pillow goes by a file's content, and for some other formats it starts a program."""
DEEP = {"F": "floating-point", "I": "32-bit", "I;16": "16-bit"}
"""The modes of more than 8 bits, which Pillow clips to 255 when it converts them."""
FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "nearest": Image.Resampling.NEAREST,
    "bicubic": Image.Resampling.BICUBIC,
    "area": Image.Resampling.BOX,
    "lanczos": Image.Resampling.LANCZOS,
}


@dataclass(frozen=True)
class Placement:
    """An image's size in pixels, and where it lies in the model's input, in shares of the input's sides."""

    columns: int
    rows: int
    left: float = 0.0
    top: float = 0.0
    width: float = 1.0
    height: float = 1.0


@dataclass(frozen=True)
class Survey:
    """What a set of images has in common, so that a dark one stays darker than a bright one."""

    spans: dict[str, tuple[float, float]]
    """Black and white, for each of the `DEEP` modes that occurs."""
    notes: list[str]


def survey(files: Iterable[Path], channels: int) -> Survey:
    ends: dict[str, tuple[float, float]] = {}
    notes: dict[str, None] = {}
    for path in files:
        with opened(path) as image:
            if (mode := _deep_mode(image)) is not None:
                values = _deep_values(image)
                if (finite := values[np.isfinite(values)]).size:
                    low, high = ends.get(mode, (np.inf, -np.inf))
                    ends[mode] = (min(low, float(finite.min())), max(high, float(finite.max())))
                if finite.size < values.size:
                    notes["Pixels that are NaN or infinite become black, and those at +infinity white."] = None
            elif image.has_transparency_data and channels < 4:
                notes["Transparent parts of images become white, or black behind a white picture."] = None
            if getattr(image, "is_animated", False):
                notes["Of an image with several frames or pages, the first is used."] = None
    spans = {mode: _span(mode, *found) for mode, found in ends.items()}
    depths = [f"In the {DEEP[mode]} images, {a:g} is black and {b:g} white." for mode, (a, b) in spans.items()]
    return Survey(spans, [*depths, *notes])


def _span(mode: str, low: float, high: float) -> tuple[float, float]:
    """Return the usual span that the values fill, or else their own. Cameras store 10 or 12 bits in 16."""
    if mode == "F" and low > -high / 8 and 1 / 255 <= high <= 1:
        return min(low, 0), 1
    if mode == "F" and -1 <= low < 0 and 1 / 8 < high <= 1:
        return -1, 1
    for white in (255, 1023, 4095, 65535):
        if low >= 0 and white / 16 < high <= white:
            return 0, white
    low = 0 if 0 <= low <= 0.9 * high or low == high > 0 else low
    return low, high if high > low else low + 1


def resized(
    image: Image.Image, width: int, height: int, channels: int, settings: Preprocessing, found: Survey
) -> tuple[np.ndarray, Placement]:
    """Return the picture as grey, RGB or RGBA of the shape [height, width, channels], and where it lies in that."""
    if (mode := _deep_mode(image)) is not None:
        low, high = found.spans.get(mode, (0, 1))
        grey = np.nan_to_num((_deep_values(image) - low) / (high - low), posinf=1, neginf=0).astype(np.float32)
        bands, white = [Image.fromarray(grey)] * min(channels, 3), 1
        bands += [Image.new("F", image.size, 1)] * (channels == 4)
    else:
        bands, white = list(_converted(image, channels).split()), 255
    (w, h), inner, box = image.size, (width, height), None
    if settings.resize == "letterbox":
        scale = min(width / w, height / h)
        inner = max(round(w * scale), 1), max(round(h * scale), 1)
    left, top = (width - inner[0]) // 2, (height - inner[1]) // 2
    placement = Placement(w, h, left / width, top / height, inner[0] / width, inner[1] / height)
    if settings.resize == "crop":
        scale = max(width / w, height / h) / settings.crop_fraction
        x, y = max(w - width / scale, 0) / 2, max(h - height / scale, 0) / 2
        box = x, y, w - x, h - y
        placement = Placement(w, h, -x * scale / width, -y * scale / height, w * scale / width, h * scale / height)
    # Band by band, because Pillow blackens transparent pixels when it scales them together with their alpha.
    scaled = [np.asarray(band.resize(inner, FILTERS[settings.interpolation], box), np.float64) for band in bands]
    pixels = np.full((height, width, channels), settings.pad / 255)
    pixels[top : top + inner[1], left : left + inner[0]] = np.stack(scaled, -1) / white
    return pixels, placement


def thumbnail(image: Image.Image, found: Survey, longest: int = 320) -> np.ndarray:
    width, height = (max(side * min(longest, max(image.size)) // max(image.size), 1) for side in image.size)
    return (255 * resized(image, width, height, 3, Preprocessing(), found)[0]).clip(0, 255).round().astype(np.uint8)


def upright(path: Path) -> Image.Image:
    with opened(path) as image:
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return image


def of_pixels(pixels: np.ndarray) -> Image.Image:
    """Make an image of uint8 values, whose channels may come first, last or not at all."""
    if pixels.ndim == 3 and pixels.shape[2] not in (1, 3, 4):
        pixels = pixels.transpose(1, 2, 0)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _deep_mode(image: Image.Image) -> str | None:
    return "I;16" if image.mode.startswith("I;16") else image.mode if image.mode in DEEP else None


def _deep_values(image: Image.Image) -> np.ndarray:
    from PIL.TiffImagePlugin import SAMPLEFORMAT

    values, tags = np.asarray(image), getattr(image, "tag_v2", None)
    if image.mode == "I" and tags is not None and tags.get(SAMPLEFORMAT, (1,))[0] == 1:
        values = values.view(np.uint32)  # Pillow reads an unsigned TIFF as signed.
    return values.astype(np.float64)


def _converted(image: Image.Image, channels: int) -> Image.Image:
    colour = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if colour.mode == "RGBA" and channels < 4:  # A drawing often has one colour, and its shape in the alpha alone.
        alpha = np.asarray(colour.getchannel("A"), np.float64)
        is_white = (np.asarray(colour.convert("L")) * alpha).sum() > 0.9 * 255 * alpha.sum()
        colour = Image.alpha_composite(Image.new("RGBA", colour.size, "black" if is_white else "white"), colour)
    return colour.convert({1: "L", 3: "RGB", 4: "RGBA"}[channels])


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    Image.init()
    try:  # Given a path, Pillow maps a rotated TIFF into memory with its rows and columns swapped.
        with (
            path.open("rb") as file,
            Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN]) as image,
        ):
            yield image
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        cause = "its format is unknown" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise InputError(f"cannot read the image {path}: {cause}.", "Remove it, or copy it again.") from error
