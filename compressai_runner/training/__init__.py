"""The training loop and the parts that a runner holds."""
