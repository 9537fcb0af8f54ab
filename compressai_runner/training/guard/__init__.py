"""Notices that a run has diverged, and chooses the checkpoint to roll back to."""
