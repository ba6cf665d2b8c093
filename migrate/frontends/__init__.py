"""Read a model of any format, run it as the reference, and export it to a graph."""
