"""Files that take a bundle to its target."""
