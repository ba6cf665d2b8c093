"""A backend builds, loads and runs engines with one kind of TensorRT. No other code asks which one is installed."""
