"""`scan`: find what TensorRT has removed in old sources, scripts and configs, without running them."""
