"""The stages of a conversion. `stages` runs them in order, and each returns one of the frozen `values`."""
