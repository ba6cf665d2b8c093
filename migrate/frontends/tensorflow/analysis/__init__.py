"""Find a graph's inputs, outputs, constant values and training leftovers, without changing it."""
