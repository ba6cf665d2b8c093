"""The API: one function for each command. `migrate/__init__.py` gathers them."""
