"""`batch`: many models, each in a process of its own, on one machine or on several. docs/batch.md is the manual.

Only the processes that `pool` starts import TensorFlow.
"""
