"""Check that loading and running a model does nothing but compute."""
