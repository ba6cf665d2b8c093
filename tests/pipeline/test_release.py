"""The source's copy of the weights is gone before the rewritten copy comes."""

import weakref

import numpy as np

import migrate
from migrate.pipeline import stages
from tests.helpers import save


def test_nothing_holds_the_source_graph_after_the_reference(tmp_path, monkeypatch):
    nodes, alive, gather, prove = [], [], stages.gather, stages._prove

    def watched(model, *others):
        nodes.extend(map(weakref.ref, model.graph.nodes.values()))
        return gather(model, *others)

    def looking(*arguments):
        alive.extend(node() for node in nodes if node())
        return prove(*arguments)

    def network(tf):
        w = np.random.default_rng(0).normal(size=(300, 300)).astype(np.float32)
        tf.matmul(tf.placeholder(tf.float32, [1, 300], "x"), w, name="y")

    monkeypatch.setattr(stages, "gather", watched)
    monkeypatch.setattr(stages, "_prove", looking)
    result = migrate.convert(save(tmp_path, network), tmp_path / "out", build=False)
    assert (len(nodes), alive) == (3, [])
    assert '"MatMul": 1' in result.to_json()
