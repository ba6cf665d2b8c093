"""Sizes that depend on the data, which TensorRT-RTX cannot have: pad each to its upper bound and carry the count."""
