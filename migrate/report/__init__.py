"""Show what a run did and proved, as HTML pages."""
