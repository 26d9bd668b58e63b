"""Sampling and scoring a step's rows, in turn with training or in a worker beside it."""
