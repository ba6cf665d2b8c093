"""The SSD sample, without plugins or a config."""
