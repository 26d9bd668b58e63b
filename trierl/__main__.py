"""`python -m trierl`, which is how torchrun starts the launcher."""

from trierl.launcher import main

main()
