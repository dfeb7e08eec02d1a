"""The default method: short GA restarts, each followed by a local solve from its best point."""
