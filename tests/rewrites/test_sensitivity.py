"""One run tells which nodes cause the fp16 error, and few more tell how many must stay in fp32."""

import math

import numpy as np
import pytest

from migrate.validation.cpu import CpuSession
from rewrites.ir.serialise import to_model
from rewrites.precision.half import half_nodes, simulate_half
from rewrites.precision.search import largest
from rewrites.precision.sensitivity import error_shares
from tests.rewrites.layers import drawn, graph_of, run

SHAPE = (256, 32)


def shares_of(graph, x):
    return error_shares(graph, (), (), lambda g: CpuSession(to_model(g).SerializeToString()).run({"x": x}))


def dense(x, seed, width=32):
    return x @ np.random.default_rng(seed).normal(0, x.shape[1] ** -0.5, (x.shape[1], width))


NETWORKS = {
    "chain": lambda x: dense(dense(dense(x, 0, 1024).apply("Relu"), 1), 2),
    "cancelling": lambda x: dense((dense(dense(x, 0), 1) + 300) - 300, 2),
    "faint branch": lambda x: dense(dense(dense(x, 0, 1024), 1) * 0.01 + dense(dense(x, 4, 512), 2), 3),
    "gate": lambda x: dense(dense(x, 0) * 100 * dense(dense(x, 1, 1024), 2), 3) * 1e-2,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_shares_are_those_of_one_trial_for_each_layer(name):
    graph, x = graph_of(NETWORKS[name], SHAPE), drawn(*SHAPE)
    shares, exact = shares_of(graph, x), run(graph, x)

    def squared_error(kept):
        return np.square(run(simulate_half(graph, kept), x) - exact).sum()

    assert sum(shares.values()) == pytest.approx(1)
    for layer in (node.y.name for node in half_nodes(graph) if node.op == "MatMul"):
        freed = shares.keys() - {node.y.name for node in half_nodes(graph, [layer])}  # With the nodes that follow it.
        assert sum(map(shares.get, freed)) == pytest.approx(1 - squared_error([layer]) / squared_error([]), abs=0.15)


def summed(x, step):
    return x.builder.loop(40, [x], lambda _, state: (None, [step(state[0])], []))[0]


def test_a_loop_without_layers_has_its_share_and_hands_on_the_rest():
    def network(x):
        far = dense(dense(x, 0, 1024), 1)
        return dense(summed(dense(x, 2) * 0.01, lambda total: total + far), 3)

    graph, x = graph_of(network, SHAPE), drawn(*SHAPE)
    shares, nodes = shares_of(graph, x), half_nodes(graph)
    inside = [node.y.name for node in nodes if node.y.scope.depth]
    before, after = (np.square(run(simulate_half(graph, kept), x) - run(graph, x)).sum() for kept in ((), inside))
    assert shares.keys() == {node.y.name for node in nodes}
    assert sum(map(shares.get, inside)) == pytest.approx(1 - after / before, abs=0.15)
    assert max(shares, key=shares.get) in [*inside, *(node.y.name for node in nodes if node.x.shape[-1] == 1024)]


def test_layers_in_a_loop_have_no_shares():
    assert shares_of(graph_of(lambda x: summed(x, lambda h: dense(h, 0).apply("Tanh")), SHAPE), drawn(*SHAPE)) is None


def test_an_error_that_no_island_mends_ends_the_search():
    trials = set()
    kept = largest({f"n{i}": 0.97**i for i in range(300)}, lambda kept: trials.add(kept) or 2.0, 1)
    assert (len(kept), len(trials)) == (300, 4)


def test_an_overflow_has_no_shares():
    assert shares_of(graph_of(lambda x: dense(dense(x * 1e6, 0), 1), SHAPE), drawn(*SHAPE)) is None


@pytest.mark.parametrize("skew", [1, 0.5, 2])
def test_few_trials_find_few_nodes_even_if_the_shares_are_off(skew):
    true, trials = {f"n{i}": 0.97**i for i in range(300)}, []

    def error(kept):
        trials.append(kept)
        return math.sqrt(sum(share for name, share in true.items() if name not in kept))

    fewest = next(count for count in range(300) if error(list(true)[:count]) <= 1)
    trials.clear()
    kept = largest({name: share**skew for name, share in true.items()}, error, 1)
    assert len(trials) <= 6
    assert error(kept) <= 1
    assert len(kept) <= 1.2 * fewest


def test_all_nodes_stay_if_nothing_less_passes():
    assert largest({"a": 0.9, "b": 0.1, "c": 0.0}, lambda kept: 0 if len(kept) == 3 else math.inf, 1) == set("abc")
