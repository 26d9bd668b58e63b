"""What surrounds a training loop: the run folder, data order, metrics and checkpoints."""
