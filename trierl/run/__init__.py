"""What surrounds a training loop: set-up, the run folder, metrics and checkpoints."""
