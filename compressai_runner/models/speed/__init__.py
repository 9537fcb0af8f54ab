"""Faster forms of CompressAI's layers, for training."""
