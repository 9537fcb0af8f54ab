"""Tries a model on small images, to find what it needs and what is wrong with it."""
