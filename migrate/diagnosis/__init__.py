"""`diagnose`: find the node of the original model at which the values part. docs/diagnose.md explains the method.

Only `original` needs TensorFlow, and only `original` and `matching` need what a target machine lacks.
"""
