"""Rewrites that only one flavour of TensorRT needs."""
