"""Lowerings, one file per family. The registry finds every module here."""
