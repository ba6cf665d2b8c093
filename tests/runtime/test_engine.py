"""`migrate.Engine`: NumPy in, NumPy out."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import migrate
from tests.runtime.handmade import MATRIX, classifier, noise

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return migrate.build(classifier(tmp_path_factory.mktemp("engine") / "bundle"), runs=1).path


def assert_right(scores, x):
    powers = np.exp(x @ MATRIX)
    np.testing.assert_allclose(scores, powers / powers.sum(1, keepdims=True), rtol=1e-4)


def test_results_follow_the_input_and_outlive_the_next_call(bundle):
    batches = [noise(size, 8, seed=seed) for seed, size in enumerate([4, 4, 4, 1, 1, 1, 3, 4])]
    with migrate.Engine(bundle) as engine:
        results = [engine(x=x)["scores"] for x in batches]
    for scores, x in zip(results, batches, strict=True):
        assert_right(scores, x)


def test_arrays_as_callers_have_them(bundle):
    x = noise(8, 3).T
    with migrate.Engine(bundle) as engine:
        for given in ({"x": x}, {"x:0": x.astype(np.float64)}, {"x": x.tolist()}):
            assert_right(engine(given)["scores"], x)


def test_threads_take_turns(bundle):
    batches = [noise(1 + seed % 4, 8, seed=seed) for seed in range(40)]
    with migrate.Engine(bundle) as engine, ThreadPoolExecutor(4) as pool:
        for result, x in zip(pool.map(lambda x: engine(x=x), batches), batches, strict=True):
            assert_right(result["scores"], x)


def test_a_mistake_is_explained_and_the_engine_goes_on(bundle):
    mistakes = {
        "Did you mean 'x'": {"X": noise(1, 8)},
        "is missing": {},
        r"takes \[1, 8\] to \[4, 8\]": {"x": noise(5, 8)},
        r"has shape \[8\]": {"x": noise(8)},
        "is uint8": {"x": np.ones((1, 8), np.uint8)},
    }
    with migrate.Engine(bundle) as engine:
        for message, given in mistakes.items():
            with pytest.raises(migrate.InputError, match=message):
                engine(given)
            assert_right(engine(x=noise(2, 8))["scores"], noise(2, 8))
    with pytest.raises(migrate.InputError, match="closed"):
        engine(x=noise(2, 8))
