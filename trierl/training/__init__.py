"""What surrounds a training loop: flags, logs and checkpoints."""
