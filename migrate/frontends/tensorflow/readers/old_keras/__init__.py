"""Give the files of earlier versions of Keras the meaning that they had when they were saved."""
