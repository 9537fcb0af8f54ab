"""Measures codecs on images or clips: the scorer, its metrics, and `evaluate`."""
