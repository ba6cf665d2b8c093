"""The graph that every rewrite works on: graphsurgeon tensors with known types, ranks and symbolic sizes."""
