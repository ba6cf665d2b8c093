"""What a run did and proved: as data, as JSON, on the terminal and as a page."""
