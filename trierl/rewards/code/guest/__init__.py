"""What runs inside a sandbox. It is imported there as `guest`, and cannot import trierl."""
