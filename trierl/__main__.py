"""`python -m trierl`, which is how torchrun starts the launcher."""

from trierl.cli.launcher import main

main()
