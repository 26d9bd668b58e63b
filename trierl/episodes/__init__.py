"""Multi-turn tasks: playing an environment, and learning from its expert."""
