"""Scoring codecs on images, and the result file."""
