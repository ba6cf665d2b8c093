"""Rewrites that make an engine faster. `rewrites.order` says which of them run, and when."""
