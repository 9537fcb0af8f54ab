"""Pixels to bytes and back."""
