"""Read data sets and their labels as people have them."""
