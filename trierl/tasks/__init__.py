"""What is to be learned: a task, its options, its splits, and mixtures of tasks."""
