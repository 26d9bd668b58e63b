"""Loading a model, and running it once per distinct prefix."""
