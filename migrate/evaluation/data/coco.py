"""Read the boxes of a COCO annotation file."""

from __future__ import annotations

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from migrate.errors import InputError, first_line
from migrate.evaluation.data.labels import BoxLabels, read_text
from migrate.evaluation.data.tables import Find

KEPT = {"images", "annotations", "categories", "id", "name", "file_name", "width", "height"}
KEPT |= {"image_id", "category_id", "bbox", "iscrowd"}
FORM = (
    "COCO's form has `images`, `categories` and `annotations`, each with an `image_id`, a `category_id` and a `bbox`."
)


def read_json(path: Path, **options: Any) -> Any:
    try:
        return json.loads(read_text(path), **options)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}.", "Save it again.") from None


def read(path: Path, find: Find, hint: str) -> tuple[list[str], BoxLabels]:
    """Return the images in the order of their ids, as pycocotools takes them, and their boxes."""
    content = read_json(path, object_pairs_hook=lambda pairs: {key: value for key, value in pairs if key in KEPT})
    try:
        images, annotations = sorted(content["images"], key=lambda image: image["id"]), list(content["annotations"])
        categories = {int(category["id"]): str(category["name"]) for category in content["categories"]}
        places = {image["id"]: index for index, image in enumerate(images)}
        names = [str(image["file_name"]) for image in images]
        sizes = np.array([(image.get("width") or 0, image.get("height") or 0) for image in images], float)
        rows = [_row(path, number, box, places, categories) for number, box in enumerate(annotations)]
    except KeyError as error:
        raise InputError(f"{path} is no COCO file of boxes: {error} is missing.", FORM) from None
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(f"{path} is no COCO file of boxes: {first_line(error)}.", FORM) from None
    files = []
    for name in names:
        if (file := find(name)) is None:
            raise InputError(f"{path}: there is no single file for {name!r}.", hint)
        files.append(file)
    identities = {"image id": [image["id"] for image in images], "image": files}
    for kind, values in {**identities, "category id": [entry["id"] for entry in content["categories"]]}.items():
        for twice in (value for value, count in Counter(values).items() if count > 1):
            raise InputError(f"{path} lists the {kind} {twice!r} twice.", "Keep one.")
    boxes = np.array(sorted(rows, key=lambda row: row[0])).reshape(-1, 7)
    if boxes[:, 6].all():
        raise InputError(f"{path} holds no boxes to find.", "Name the file with the annotations.")
    return files, BoxLabels(path, categories, sizes, boxes, np.searchsorted(boxes[:, 0], np.arange(len(files) + 1)))


def _row(path: Path, number: int, box: Any, places: dict[Any, int], categories: dict[int, str]) -> list[float]:
    where, edges = f"{path}: annotation {box.get('id', f'number {number + 1}')}", box.get("bbox")
    if box["image_id"] not in places:
        raise InputError(f"{where} is of the image {box['image_id']!r}, which is not in `images`.", "Add or delete it.")
    if int(box["category_id"]) not in categories:
        problem = f"{where} has the category {box['category_id']!r}, which is not in `categories`."
        raise InputError(problem, "Add or delete it.")
    numbers = list(map(float, edges)) if isinstance(edges, list) else []
    if len(numbers) != 4 or not all(map(math.isfinite, numbers)) or min(numbers[2:]) < 0:
        raise InputError(f"{where} has the bbox {edges!r}.", "A bbox is [left, top, width, height], in pixels.")
    return [places[box["image_id"]], int(box["category_id"]), *numbers, bool(int(box.get("iscrowd") or 0))]
