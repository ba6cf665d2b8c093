"""Measurements beside the by-hand route. docs/performance.md has the commands and the results."""
