"""Compute many alike things with one op each: the classes of a detector, or the steps of a map."""
