"""Read a model, cut it to the user's inputs and outputs, and compute what it gives."""
