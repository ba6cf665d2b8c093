"""Rewrites that depend on which TensorRT the model is for."""
