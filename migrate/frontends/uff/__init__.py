"""UFF files. `lower` turns the graph into ONNX and `evaluate` runs it in NumPy; neither uses the other."""
