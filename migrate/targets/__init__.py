"""--target: fit the ONNX model to another TensorRT than the installed one, which `migrate.target` runs."""
