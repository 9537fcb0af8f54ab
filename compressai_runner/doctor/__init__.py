"""The `doctor` command: short trial runs that show what training will do on this machine."""
