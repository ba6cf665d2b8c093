"""TensorFlow to ONNX: a tracer walks the graph, and each op goes to its lowering in `ops/` or else to tf2onnx."""
