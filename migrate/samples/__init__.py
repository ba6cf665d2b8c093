"""The inputs that a proof rests on: the user's data, and drawn ones."""
