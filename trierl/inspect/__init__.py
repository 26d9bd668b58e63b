"""`trierl inspect`: reading a run's logs, and saying what looks wrong."""
