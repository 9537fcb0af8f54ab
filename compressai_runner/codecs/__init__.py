"""Codecs, which encode images and video to bytes and decode them again."""
