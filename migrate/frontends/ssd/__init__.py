"""Find the parts of an SSD in a TensorFlow graph, and give it the bindings that its UFF engine had."""
