"""Helpers for models: their weights, entropy models and statistics."""
