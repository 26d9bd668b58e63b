"""Episodes of one prompt and one completion."""
