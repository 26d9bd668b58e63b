"""Episodes in which the model calls tools."""
