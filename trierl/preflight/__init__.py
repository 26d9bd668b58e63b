"""Everything before the first step: choosing the task, loading, and every check."""
