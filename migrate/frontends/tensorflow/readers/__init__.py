"""Read each of TensorFlow's formats into a `Source`."""
