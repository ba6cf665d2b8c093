"""What TensorRT cannot do without. `steps` runs it in order."""
