"""Gather the inputs that a proof rests on: the user's data, and random ones."""
