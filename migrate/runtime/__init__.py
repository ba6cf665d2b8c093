"""Build, run, validate and time engines. Bundles carry this package, so it runs on Python 3.6 with only NumPy."""
