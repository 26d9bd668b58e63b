"""Types and arithmetic that know nothing of models or files."""
