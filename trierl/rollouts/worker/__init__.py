"""The rollout worker: a process that samples while the trainer updates."""
