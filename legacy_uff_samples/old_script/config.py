"""As such files were written: UFF had no leaky ReLU, so a plugin took the place of its ops."""

import graphsurgeon as gs

leak = gs.create_plugin_node("leak", op="LReLU_TRT", negSlope=0.1)


def preprocess(dynamic_graph: gs.DynamicGraph) -> None:
    dynamic_graph.collapse_namespaces({"leak": leak})
