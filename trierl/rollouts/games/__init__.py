"""Episodes in an environment with Gymnasium's `reset` and `step`."""
