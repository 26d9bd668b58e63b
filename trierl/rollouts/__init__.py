"""From rows to scored trajectories: one turn or many, in this process or a worker."""
