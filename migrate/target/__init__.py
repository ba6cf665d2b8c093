"""Everything that runs on the target machine. It imports neither TensorFlow nor onnx."""
