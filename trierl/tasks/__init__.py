"""What is to be learned: tasks, their prompts, rewards, environments and splits."""
