"""Episodes of the user's own agent, which calls the model over HTTP."""
