"""ONNX ops that other exporters write and TensorRT lacks. They are lowered while a file is read."""
