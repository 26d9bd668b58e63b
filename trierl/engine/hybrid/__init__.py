"""Layers that keep a state in place of keys: convolutions, the delta rule and Mamba-2."""
