"""Saving and restoring a run, and the ways in which one starts."""
