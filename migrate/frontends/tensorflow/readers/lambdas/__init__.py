"""Read the bytecode of Keras's Lambda layers as formulas, without running it."""
