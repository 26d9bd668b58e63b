"""Unit tests as a reward, and the sandbox that generated code runs in."""
