"""The command line: flags to configs, and the `trierl` command."""
