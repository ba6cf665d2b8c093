"""--target: make the ONNX model fit another TensorRT than the installed one. `migrate.target` runs the installed one."""
