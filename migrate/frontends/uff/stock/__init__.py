"""The stock plugins that become standard ops unless --plugin keeps them, as TensorRT 8.5.2 computes them."""
