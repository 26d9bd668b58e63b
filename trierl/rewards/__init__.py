"""Rewards: the adapters for users' functions, and the built-in ones."""
