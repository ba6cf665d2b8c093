"""Give the files of Keras 1 and early Keras 2 the meaning that they had when they were saved."""
