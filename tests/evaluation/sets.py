"""Small bundles whose answers can be read off their inputs, and labelled sets for them. No TensorFlow is needed."""

import json

import numpy as np
import onnx
from PIL import Image

from migrate.bundle.report import Preprocessing
from migrate.validation.arrays import TOLERANCES
from migrate.validation.compare import Criteria
from migrate.validation.cpu import CpuSession
from tests.runtime.handmade import noise, onnx_model, write_bundle

NAMES = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hôtel"]
ROWS = 130


def bundle(folder, make, shape, damage=0.0, dtype="f4", detections=(), **fields):
    """`make(damage)` gives the model. The bundle is laid out as one in fp16, with the sound model as fp32.onnx."""
    sound = CpuSession(make(0.0).SerializeToString())
    feeds = [{"x": (abs(noise(*shape, seed=seed)) * (255 if dtype == "u1" else 1)).astype(dtype)} for seed in range(3)]
    fields |= {"precision": "fp16", "criteria": Criteria(TOLERANCES["fp16"], {}, detections)}
    write_bundle(folder, make(damage), lambda x: sound.run({"x": x}), feeds, **fields)
    onnx.save(make(0.0), folder / "fp32.onnx")
    return folder


def classifier(folder, damage=0.0, batch=1, last="Softmax", **fields):
    """The class is the brightest of an image's 8 rows. `damage` favours class 0."""

    def make(damage):
        text = f"""g (float[{batch}, 8, 12, 1] x) => (float[{batch}, 8] scores) {{
            rows = ReduceMean <axes = [2, 3], keepdims = 0> (x)
            logits = Add(rows, bias)
            scores = {last}(logits)
        }}"""
        return onnx_model(text, {"bias": np.where(np.arange(8), 0, damage).astype("f4")})

    return bundle(folder, make, (batch, 8, 12, 1), damage, preprocessing=Preprocessing("grey", [0], [255]), **fields)


def striped(count, seed=0):
    """Return images and their labels. The labelled row is the brightest in most of them."""
    rng = np.random.default_rng(seed)
    labels, pixels = np.arange(count) % 8, rng.integers(0, 150, (count, 8, 1)) + rng.integers(0, 20, (count, 8, 12))
    pixels[np.arange(count), labels] += rng.integers(0, 85, (count, 1)) * (rng.random((count, 1)) < 0.9)
    return pixels.astype("u1"), labels


def class_folders(folder, pixels, labels, names=NAMES):
    files = [f"{names[label]}/{index:05}.png" for index, label in enumerate(labels)]
    for file, image in zip(files, pixels, strict=True):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / file)
    return files


def detector(folder, damage=0.0, table=False):
    """Each row of a grey image is a detection: top, left, bottom, right, score and class. `damage` moves the boxes."""

    def make(damage):
        start = f"""g (float[1, {ROWS}, 8, 1] x) => (%s) {{
            flat = Reshape(x, shape)
            moved = Add(flat, shift)
            scaled = Mul(moved, scale)"""
        constants = {"shape": np.array([1, ROWS, 8]), "shift": np.float32([damage] * 4 + [0] * 4)}
        constants["scale"] = np.float32([1 / 256] * 5 + [1] * 3)
        if table:
            text = start % f"float[1, 1, {ROWS}, 7] NMS" + "\n rows = Gather <axis = 2> (scaled, order)"
            constants |= {"order": np.array([6, 5, 4, 1, 0, 3, 2]), "one": np.array([1])}
            return onnx_model(text + "\n NMS = Unsqueeze(rows, one) }", constants)
        text = start % f"float[1, {ROWS}, 4] a, float[1, {ROWS}] b, float[1, {ROWS}] c"
        text += "".join(f"\n {name} = Gather <axis = 2> (scaled, of_{name})" for name in "abc")
        return onnx_model(text + "}", constants | {"of_a": np.arange(4), "of_b": np.array(5), "of_c": np.array(4)})

    def whole(damage):
        model = make(damage)
        model.graph.node[0].input[0] = "pixels"
        model.graph.node.insert(0, onnx.helper.make_node("Floor", ["raised"], ["pixels"], "pixels"))
        model.graph.node.insert(0, onnx.helper.make_node("Add", ["x", "half"], ["raised"], "raised"))
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0.5, "f4"), "half"))
        return model

    fields = {"preprocessing": Preprocessing("grey", [0], [1]), "detections": ["NMS"] if table else ["a", "b", "c"]}
    return bundle(folder, whole, (1, ROWS, 8, 1), damage, **fields)


def coco_set(folder, count, seed=0):
    """Write images for `detector` and their COCO file, and return the detections in COCO's form.

    There are crowds, equal scores, twin boxes, inverted boxes, empty images, and more than 100 detections of a class.
    """
    rng, images, annotations, results = np.random.default_rng(seed), [], [], []
    (folder / "images").mkdir(parents=True)
    for number in rng.permutation(count).tolist():
        corners = rng.integers(0, 120, (rng.integers(0, 7), 2))
        truth = np.column_stack(
            [corners, corners + rng.integers(30, 120, corners.shape), rng.choice([1, 2, 5], len(corners))]
        )
        truth = np.concatenate([truth, truth[:1]]) if number % 5 == 0 else truth
        rows = np.zeros((ROWS, 8), int)
        for row in rows[: ROWS if number % 7 == 0 else rng.integers(0, 25)]:
            is_near = len(truth) and rng.random() < 0.6
            near = truth[rng.integers(len(truth))] if is_near else [*rng.integers(0, 240, 4), rng.choice([1, 2, 3, 5])]
            row[:4], row[5] = np.clip(near[:4] + rng.integers(-9, 10, 4), 0, 255), 1 if number % 14 == 0 else near[4]
            row[4] = 8 * rng.integers(1, 32 if is_near else 20)
            results.append({"image_id": number, "category_id": int(row[5]), "bbox": _bbox(row), "score": row[4] / 256})
        Image.fromarray(rows.astype("u1")).save(folder / f"images/{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": 8, "height": ROWS})
        for box in truth:
            entry = {"id": len(annotations) + 1, "image_id": number, "category_id": int(box[4]), "bbox": _bbox(box)}
            annotations.append({**entry, "area": np.prod(_bbox(box)[2:]), "iscrowd": int(rng.random() < 0.15)})
    categories = [{"id": number, "name": NAMES[number]} for number in (1, 2, 3, 5)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "coco.json").write_text(json.dumps(content, indent=1))
    return results


def _bbox(row):
    top, left, bottom, right = (np.array(row[:4]) / 256).tolist()
    return [8 * left, ROWS * top, 8 * (right - left), ROWS * (bottom - top)]


def segmenter(folder, damage=0.0, last="Softmax <axis = 3> (logits)", shape="float[1, 16, 16, 3]", resize="stretch"):
    """A pixel's class is its strongest colour. `damage` favours red."""

    def make(damage):
        text = f"g (float[1, 16, 16, 3] x) => ({shape} y) {{ logits = Add(x, bias) \n y = {last} }}"
        return onnx_model(text, {"bias": np.float32([damage, 0, 0]), "green": np.array([1])})

    settings = Preprocessing(std=[255] * 3, resize=resize, interpolation="nearest")
    return bundle(folder, make, (1, 16, 16, 3), damage, preprocessing=settings)


def masked_set(folder, count, size=(16, 16), flaws=0.1, seed=0):
    """Write images of coloured blocks and their masks. Return the classes that the images show, and the masks."""
    rng, (rows, columns) = np.random.default_rng(seed), size
    masks = rng.integers(0, 3, (count, rows // 4, columns // 4)).repeat(4, 1).repeat(4, 2).astype("u1")
    shown = np.where(rng.random(masks.shape) < flaws, rng.integers(0, 3, masks.shape), masks)
    masks[:, 0, :3] = 255
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)
    for index in range(count):
        Image.fromarray(100 + np.eye(3, dtype="u1")[shown[index]] * 100).save(folder / f"images/{index}.bmp")
        Image.fromarray(masks[index]).convert("P").save(folder / f"masks/{index}.png")
    return shown, masks
