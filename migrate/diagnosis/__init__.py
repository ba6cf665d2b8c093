"""Find the first node whose values are wrong (docs/diagnose.md). Only `original` and `matching` need the converter."""
