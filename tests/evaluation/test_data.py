"""Every form of a labelled set gives the same figure, and every gap in one is named."""

import json
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest

import migrate
from tests.evaluation.sets import NAMES, class_folders


def top1(*arguments, **options):
    found = migrate.evaluate("bundle", *arguments, **options)
    return found.samples, found.metrics["top1"].tested.value


def by_hand(pixels, labels, _):
    return len(labels), (pixels.mean(2).argmax(1) == labels).mean()


def write(name, lines, encoding="utf-8", end="\n"):
    Path(name).write_bytes((end.join(lines) + end).encode(encoding))
    return name


TABLES = {
    "header": ("file,label", "{file},{label}"),
    "none": (None, "{file},{name}"),
    "spaces": (None, "{file} {label}"),
    "spreadsheet": ("Labels of March;;\n;;\nNote;Class;File name", 'x, y;{label},0;"{windows}"\n;;'),
    "pandas": (",path,class_id,width", "{index},./set/{file},{label}.0,12"),
    "stems": ("id\tbreed", "{stem}\t{decomposed}"),
    "label first": ("label,id", "{label},{stem}"),
}


@pytest.mark.parametrize("form", TABLES)
def test_tables(striped, form):
    (header, pattern), (_, labels, files) = TABLES[form], striped
    lines = [
        pattern.format(
            index=index,
            file=file,
            label=label,
            name=NAMES[label],
            stem=Path(file).stem,
            windows=file.replace("/", "\\"),
            decomposed=unicodedata.normalize("NFD", NAMES[label]),
        )
        for index, (file, label) in enumerate(zip(files, labels, strict=True))
    ]
    write("labels.csv", [*filter(None, [header]), *lines[::-1]], *["utf-16", "\r\n"] * (form == "spreadsheet"))
    assert top1("set", "labels.csv") == by_hand(*striped)


def test_folders_and_lists(striped):
    pixels, labels, files = striped
    write("list.csv", [f"set/{file},{label + 1}" for file, label in zip(files, labels, strict=True)])
    class_folders(Path("numbered"), pixels, labels, range(8))
    class_folders(Path("reversed"), pixels, labels, NAMES[::-1])
    write("lines.txt", [name.upper() for name in NAMES[::-1]])
    write("map.pbtxt", [f"item {{\n id: {i + 1}\n name: '{name}' }}" for i, name in enumerate(NAMES[::-1])])
    write("keras.json", [json.dumps({name: 7 - index for index, name in enumerate(NAMES)})])
    found = [top1("set"), top1("numbered"), top1("list.csv", label_offset=-1)]
    found += [top1("reversed", classes=classes) for classes in (NAMES[::-1], "lines.txt", "keras.json")]
    assert {*found, top1("reversed", classes="map.pbtxt", label_offset=-1)} == {by_hand(*striped)}


def test_arrays(striped):
    pixels, labels, _ = striped
    np.savez_compressed("both.npz", images=pixels, labels=labels[:, None])
    np.savez(
        "split.npz", x_train=pixels[:3], y_train=labels[:3], x_test=pixels[..., None] / 255, y_test=np.eye(8)[labels]
    )
    np.save("x.npy", pixels[:, None, ..., None] / 255)
    write("y.txt", map(str, labels))
    write("y.csv", ["index,label", *(f"{index},{NAMES[labels[index]]}" for index in np.argsort(labels))])
    for index, label in enumerate(labels):
        Path(f"arrays/{label}").mkdir(parents=True, exist_ok=True)
        np.savez(f"arrays/{label}/{index}.npz", **{"x:0": pixels[index][None, ..., None] / 255})
    found = [top1("both.npz"), top1("split.npz:x_test", "split.npz:y_test"), top1("x.npy", "y.txt"), top1("arrays")]
    assert {*found, top1("x.npy", "y.csv"), top1({"x": pixels}, list(labels))} == {by_hand(*striped)}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("", r"1 file\(s\) in set have no label: bee/00009.png"),
        ("bee/00009.png,", "line 11: 'bee/00009.png' has no label"),
        ("bee/00009.png,8", "line 11: the model has no class 8: its classes are 0 to 7"),
        ("bee/00009.png,-1", "line 11: the model has no class -1"),
        ("bee/00009.png,n/a", "line 11: 'n/a' is no class number"),
        ("bee/00009.png,1,5", "line 11: '5' stands after the last column"),
        ("bee/0009.png,1", "line 11: there is no single file for 'bee/0009.png'"),
        ("ant/00000.png,1", "line 11: ant/00000.png has another label in line 2"),
    ],
)
def test_a_faulty_row_is_named(striped, row, message):
    lines = [f"{file},{label}" for file, label in zip(striped[2], striped[1], strict=True)]
    write("labels.csv", ["file,label", *lines[:9], row, *lines[10:]])
    with pytest.raises(migrate.InputError, match=message):
        top1("set", "labels.csv")
    assert not list(Path().glob("*evaluation*"))


def test_files_are_left_out_only_by_name(striped):
    shutil.copy("set/ant/00000.png", "set/stray.png")
    Path("set/ant/photo.heic").write_bytes(b"x")
    with pytest.raises(migrate.InputError, match=r"have no label: stray\.png"):
        top1("set")
    found = migrate.evaluate("bundle", "set", skip_unlabelled=True)
    assert found.samples == 48
    assert all(name in " ".join(found.warnings) for name in ("stray.png", "ant/photo.heic"))


@pytest.mark.parametrize("kept", [0, 5, 80])
def test_an_unreadable_image_is_named(striped, kept):
    file = Path("set/cat/00010.png")
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(migrate.InputError, match=r"cannot read the image set/cat/00010\.png"):
        top1("set")
    assert not list(Path().glob("*evaluation*"))


def test_classes_are_never_guessed_from_a_part(striped):
    shutil.rmtree("set/cat")
    with pytest.raises(migrate.InputError, match=r"name 7 classes .* the model has 8"):
        top1("set")
    assert top1("set", classes=NAMES)[0] == 42
    Path("set/dog").rename("set/dogs")
    with pytest.raises(migrate.InputError, match=r"(?s)no class 'dogs'.*Did you mean 'dog'"):
        top1("set", classes=NAMES)
    with pytest.raises(migrate.InputError, match="--classes ends at class 8"):
        top1("set", classes=["Classes", *NAMES])
    assert migrate.evaluate("bundle", "set", False).metrics == {}


def test_stacks_that_do_not_fit_are_named(striped):
    pixels, labels, _ = striped
    for data, given, message in [
        (pixels, labels[1:], "47 labels, and data 48 samples"),
        (pixels[:, :4] / 255, labels, r"data\[0\] gives 'x' the shape \[4, 12\]"),
        (pixels, labels + 0.5, r"labels\[0\] is neither one class"),
        (pixels, np.ones((48, 8)), "neither one class nor a one-hot row"),
        ({"a": pixels, "b": pixels}, labels, "holds a, b, and the model takes x"),
        ("absent.npz", None, "does not exist"),
    ]:
        with pytest.raises(migrate.InputError, match=message):
            top1(data, given)
