"""mAP is that of pycocotools, and boxes land where they are in the image."""

import json

import numpy as np
import pytest
from PIL import Image

import migrate
from migrate.bundle.report import Preprocessing
from migrate.evaluation.feeding import Fed
from migrate.evaluation.tasks.average_precision import Ledger, matched
from migrate.evaluation.tasks.boxes import BoxOutputs
from migrate.samples import images
from tests.evaluation import sets


@pytest.mark.parametrize(("seed", "table"), [(0, False), (1, True)])
def test_map_equals_that_of_pycocotools(tmp_path, seed, table):
    coco, scoring = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    results = sets.coco_set(tmp_path, 60, seed)
    truth = coco.COCO(tmp_path / "coco.json")
    theirs = scoring.COCOeval(truth, truth.loadRes(results), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    bundle = sets.detector(tmp_path / "b", table=table)
    found = migrate.evaluate(bundle, tmp_path / "images", tmp_path / "coco.json", max_drop=0)
    assert [metric.tested.value for metric in found.metrics.values()] == pytest.approx(theirs.stats[:3], abs=1e-12)
    assert 0.05 < found.metrics["map"].tested.low < theirs.stats[0] < found.metrics["map"].tested.high
    assert (found.gate, found.agreement["same_detections"].value) == ("map", 1)


def test_a_weight_counts_as_that_many_copies_of_an_image(tmp_path):
    rng, weights = np.random.default_rng(0), np.array([2, 0, 1, 3], "u1")
    truth = np.array([[0, 0, 0, 9, 9, 0], [0, 20, 20, 9, 9, 0], [0, 40, 40, 9, 9, 1]], float)
    found = [np.tile(truth, (3, 1)) + rng.random((9, 6)) * [0, 2, 2, 0, 0, 0] for _ in weights]
    weighed, copied = Ledger(tmp_path / "a"), Ledger(tmp_path / "b")
    for sample, rows in enumerate(found):
        rows[:, 5] = np.sort(rng.random(9))[::-1]
        weighed.add(0, matched(sample, rows, truth))
        for _ in range(weights[sample]):
            copied.add(0, matched(0, rows, truth))
    want = copied.precisions(0, np.zeros(12, int), [np.ones(1, "u1")])
    np.testing.assert_allclose(weighed.precisions(0, np.arange(4).repeat(2), [weights]), want)


def test_moved_boxes_fail_with_and_without_labels(tmp_path, runtime):
    sets.coco_set(tmp_path, 20)
    good, bad = sets.detector(tmp_path / "good"), sets.detector(tmp_path / "bad", damage=15)
    migrate.build(good, runs=2)
    for labels, gate in ((tmp_path / "coco.json", "map"), (None, "same_detections")):
        assert migrate.evaluate(good, tmp_path / "images", labels, max_drop=0.5, require_gpu=True).gate == gate
        with pytest.raises(migrate.AccuracyError) as failure:
            migrate.evaluate(bad, tmp_path / "images", labels, max_drop=0.5)
        assert 'class="box"' in failure.value.evaluation.page_path.read_text()


@pytest.mark.parametrize("resize", ["stretch", "crop", "letterbox"])
@pytest.mark.parametrize(("order", "unit"), [("yxyx", 1), ("xyxy", (200, 100)), ("xywh", 1), ("cxcywh", (200, 100))])
def test_a_box_lands_on_its_object(resize, order, unit):
    photo = Image.new("L", (300, 240))
    photo.paste(255, (96, 72, 204, 132))
    settings = Preprocessing(resize=resize, crop_fraction=0.8)
    pixels, placement = images.resized(photo, 200, 100, 1, settings, images.survey([], 1))
    inside = np.argwhere(pixels[..., 0] > 0.5)[:, ::-1]
    low, high = inside.min(0) / (200, 100) * unit, (inside.max(0) + 1) / (200, 100) * unit
    forms = {"yxyx": (low[::-1], high[::-1]), "xyxy": (low, high), "xywh": (low, high - low)}
    box = np.concatenate(forms.get(order, ((low + high) / 2, high - low)))
    outputs = {"boxes": np.array([[box, box]]), "scores": np.array([[0.9, 0.8]]), "count": np.array([1])}
    rows = BoxOutputs("boxes", "scores", None, "count", order, False).read(
        outputs, Fed(0, "", {}, placement, (200, 100))
    )
    np.testing.assert_allclose(rows, [[0, 96, 72, 108, 60, 0.9]], atol=1e-9)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("annotations", {"image_id": 99}, "annotation 1 is of the image 99"),
        ("annotations", {"category_id": 77}, "annotation 1 has the category 77"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotation 1 has the bbox \[1, 2, 3\]"),
        ("images", {"file_name": "gone.png"}, "no single file for 'gone.png'"),
        ("images", {"width": 9}, "is 8x130, and .* says 9x130"),
        ("categories", {"name": "yak"}, "the model has no class 'yak'"),
    ],
)
def test_a_faulty_entry_is_named(tmp_path, part, change, message):
    sets.coco_set(tmp_path, 8)
    content = json.loads((file := tmp_path / "coco.json").read_text())
    content[part][0] |= change
    file.write_text(json.dumps(content))
    with pytest.raises(migrate.InputError, match=message):
        migrate.evaluate(sets.detector(tmp_path / "b"), tmp_path / "images", file, classes=sets.NAMES)
