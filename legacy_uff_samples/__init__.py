"""Recipes for models that the UFF flow could not convert. README.md lists them."""
