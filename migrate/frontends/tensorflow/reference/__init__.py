"""Run the user's graph in TensorFlow, for the results that the conversion must match."""
