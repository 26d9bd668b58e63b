"""Finding a final answer in a text, and comparing numbers and expressions."""
