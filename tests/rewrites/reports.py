"""Convert a small TensorFlow model, and read which rewrites applied."""

import json

import migrate
from tests.helpers import graph_def


def report_of(folder, model, shape, may_roll_back=False, **options):
    graph = graph_def(lambda tf: tf.identity(model(tf, tf.placeholder(tf.float32, shape, "x")), "y"))
    report = json.loads(migrate.convert(graph, folder / "out", outputs=["y"], **{"build": False, **options}).to_json())
    assert may_roll_back or not [record for record in report["rewrites"] if record["rolled_back"]]
    return report, {record["name"] for record in report["rewrites"] if record["applied"]}
