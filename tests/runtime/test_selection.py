"""The choice among a bundle's variants."""

import json

import pytest

import migrate
from migrate.runtime import selection
from tests.runtime.handmade import check_py, classifier, with_variants
from tests.runtime.handmade import classifier_model as model


def outcome(result):
    variants = json.loads(result.to_json())["candidates"]
    assert sorted(path.name for path in result.path.glob("*.onnx")) == sorted(v["file"] for v in variants)
    (chosen,) = (variant for variant in variants if variant["chosen"])
    assert chosen["file"] == "model.onnx"
    return chosen["name"], {variant["name"]: variant["passed"] for variant in variants}


def test_the_fastest_variant_that_is_right_and_steady_wins(on_cpu, tmp_path):
    bundle = with_variants(
        tmp_path / "bundle",
        plain=model(milliseconds=4),
        wrong=model(fault=1, milliseconds=1),
        broken=model(build=1),
        unsteady=model(unsteady=1e-7, milliseconds=1),
        fast=model(milliseconds=2),
        alike=model(milliseconds=1.99),
        reserve=model(milliseconds=1),
    )
    assert "the variant fast. Measured: plain 4 ms, wrong failed" in check_py(bundle).stderr
    passed = {"plain": True, "wrong": False, "broken": False, "unsteady": False, "fast": True, "alike": True}
    for _ in range(2):
        result = migrate.build(bundle, runs=4)
        assert outcome(result) == ("fast", {**passed, "reserve": None})
        assert len([note for note in result.notes if "Measured" in note]) == 1
    assert (bundle / "model.onnx").read_bytes() == model(milliseconds=2).SerializeToString()
    assert migrate.bench(bundle, seconds=0.01).latency_ms["median"] == 2


@pytest.mark.parametrize(
    ("half", "tuned_half", "is_built"),
    [(2, {}, False), (3.9, {}, True), (2, {"fault": 1}, True)],
    ids=["fp16 leads", "fp16 gains little", "tuned fp16 is wrong"],
)
def test_tuned_fp32_is_not_built_where_it_cannot_win(on_cpu, tmp_path, half, tuned_half, is_built):
    models = {"fp32": model(milliseconds=4), "fp32-tuned": model(milliseconds=3), "fp16": model(milliseconds=half)}
    bundle = with_variants(tmp_path / "bundle", **models, **{"fp16-tuned": model(milliseconds=1, **tuned_half)})
    assert outcome(migrate.build(bundle, runs=1))[1]["fp32-tuned"] is (True if is_built else None)


def test_a_quick_build_is_validated_and_says_that_it_is_slow(on_cpu, tmp_path):
    bundle = with_variants(tmp_path / "bundle", plain=model(milliseconds=4), fast=model(milliseconds=1))
    assert "--quick" in check_py(bundle, "--quick").stderr
    result = migrate.build(bundle, runs=1, quick=True)
    assert (result.status, outcome(result)) == ("validated", ("plain", {"plain": True, "fast": None}))
    assert result.warnings == [selection.QUICK]
    result = migrate.build(bundle, runs=1)
    assert (outcome(result)[0], result.warnings) == ("fast", [])
    with pytest.raises(migrate.MismatchError):
        migrate.build(with_variants(tmp_path / "wrong", plain=model(fault=1)), runs=1, quick=True)


def test_a_quick_build_goes_on_until_a_variant_passes(on_cpu, tmp_path):
    bundle = with_variants(tmp_path / "bundle", plain=model(fault=1), slow=model(milliseconds=4), fast=model())
    assert outcome(migrate.build(bundle, runs=1, quick=True)) == ("slow", {"plain": False, "slow": True, "fast": None})


def test_a_wrong_variant_is_never_chosen(runtime, tmp_path):
    result = migrate.build(with_variants(tmp_path / "bundle", plain=model(fault=1), reserve=model()), runs=2)
    assert (result.status, outcome(result)) == ("validated", ("reserve", {"plain": False, "reserve": True}))


def test_if_none_passes_the_first_one_is_reported(on_cpu, tmp_path):
    with pytest.raises(migrate.MismatchError) as caught:
        migrate.build(with_variants(tmp_path / "bundle", plain=model(fault=1), reserve=model(build=1)), runs=1)
    assert (caught.value.failed_dir / "model.onnx").read_bytes() == model(fault=1).SerializeToString()


def test_an_fp16_model_that_does_not_build_points_to_fp32(on_cpu, tmp_path):
    with pytest.raises(migrate.ConversionError, match=r"(?s)cannot build.*--precision fp32"):
        migrate.build(with_variants(tmp_path / "bundle", fp16=model(build=1)), runs=1)


def test_each_engine_is_validated_once(on_cpu, tmp_path, monkeypatch):
    steps, isolated = [], selection.isolated
    monkeypatch.setattr(selection, "isolated", lambda doing, *rest: steps.append(doing) or isolated(doing, *rest))
    migrate.build(with_variants(tmp_path / "bundle", plain=model(), reserve=model()), runs=1)
    assert steps == ["building the engine", "running the engine"]


def test_without_a_gpu_only_a_reserve_replaces_the_plain_variant(without_gpu, tmp_path):
    result = migrate.build(with_variants(tmp_path / "a", plain=model(), fast=model(milliseconds=0.1), reserve=model()))
    assert (result.status, outcome(result)[0]) == ("built", "plain")
    result = migrate.build(with_variants(tmp_path / "b", plain=model(build=1), fast=model(), reserve=model()))
    assert (result.status, outcome(result)[0]) == ("built", "reserve")
    with pytest.raises(migrate.MismatchError):
        migrate.build(with_variants(tmp_path / "c", plain=model(build=1), reserve=model(fault=1)))


def test_a_model_without_the_workarounds_gets_no_engine_from_that_library(on_cpu, tmp_path):
    bundle = classifier(tmp_path / "bundle", target="8.5", made_for="8.5", unsafe_on=["10"])
    assert check_py(bundle).returncode == 3
    result = migrate.build(bundle, runs=1)
    assert (result.status, result.engine_path, list(bundle.glob("*.engine"))) == ("checked", None, [])
    assert "lacks its workarounds" in result.warnings[0]
