"""The built-in callbacks, which add optional behaviour to a run."""
