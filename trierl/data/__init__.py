"""Tasks, their data files and their splits."""
