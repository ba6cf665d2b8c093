"""Mean IoU is that of a confusion matrix over the whole set."""

import numpy as np
import pytest
from PIL import Image

import migrate
from tests.evaluation import sets

FORMS = {
    "scores": {},
    "classes": {"last": "ArgMax <axis = 3, keepdims = 0> (logits)", "shape": "int64[1, 16, 16]"},
}


def mean_iou(shown, masks, classes=3):
    kept = masks != 255
    table = np.bincount(classes * masks[kept] + shown[kept], minlength=classes**2).reshape(classes, -1)
    return np.mean(np.diag(table) / (table.sum(0) + table.sum(1) - np.diag(table)))


@pytest.mark.parametrize("form", FORMS)
def test_mean_iou(tmp_path, form):
    shown, masks = sets.masked_set(tmp_path, 30)
    good, bad = (sets.segmenter(tmp_path / name, damage, **FORMS[form]) for name, damage in (("good", 0), ("bad", 0.5)))
    for data, labels in ((tmp_path / "images", tmp_path / "masks"), (np.eye(3)[shown], masks)):
        found = migrate.evaluate(good, data, labels, max_drop=0).metrics["miou"].tested
        assert found.low < found.value == pytest.approx(mean_iou(shown, masks))
    for labels, gate in ((tmp_path / "masks", "miou"), (None, "same_pixels")):
        with pytest.raises(migrate.AccuracyError) as failure:
            migrate.evaluate(bad, tmp_path / "images", labels, max_drop=1)
        assert failure.value.evaluation.gate == gate


@pytest.mark.parametrize(("resize", "size"), [("stretch", (32, 64)), ("letterbox", (32, 64)), ("crop", (64, 32))])
def test_the_answer_is_laid_over_the_image(tmp_path, resize, size):
    sets.masked_set(tmp_path, 3, size, flaws=0)
    found = migrate.evaluate(sets.segmenter(tmp_path / "b", resize=resize), tmp_path / "images", tmp_path / "masks")
    assert found.metrics["miou"].tested.value == 1


def test_white_is_the_object_in_a_black_and_white_mask(tmp_path):
    shown, masks = sets.masked_set(tmp_path, 10)
    bundle = sets.segmenter(tmp_path / "b", last="Gather <axis = 3> (logits, green)", shape="float[1, 16, 16, 1]")
    found = migrate.evaluate(bundle, tmp_path / "images", output_dir=tmp_path / "out")
    assert found.agreement["same_pixels"].value == 1
    found = migrate.evaluate(bundle, np.eye(3)[shown], 255 * (masks == 1))
    assert found.metrics["miou"].tested.value == pytest.approx(mean_iou(1 * (shown == 1), 1 * (masks == 1), 2))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (None, r"have no label: 1\.bmp"),
        (Image.new("L", (16, 16), 3), r"1\.png: the model has no class 3"),
        (Image.new("RGB", (16, 16), "red"), r"1\.png is no map of class numbers"),
        (Image.new("L", (16, 40)), r"1\.png is 16x40"),
    ],
)
def test_a_faulty_mask_is_named(tmp_path, mask, message):
    sets.masked_set(tmp_path, 3)
    (tmp_path / "masks/1.png").unlink() if mask is None else mask.save(tmp_path / "masks/1.png")
    with pytest.raises(migrate.InputError, match=message):
        migrate.evaluate(sets.segmenter(tmp_path / "b"), tmp_path / "images", tmp_path / "masks")
