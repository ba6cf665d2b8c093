"""The rules of comparison. All but `cpu` go into bundles, and run on Python 3.6 with NumPy 1.13."""
