"""`evaluate`: accuracy on a whole data set."""
