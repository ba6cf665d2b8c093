"""The output folder. What reads it goes into bundles, and runs on Python 3.6."""
