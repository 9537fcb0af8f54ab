"""The built-in training step, its speed-ups, and their check against the plain step."""
