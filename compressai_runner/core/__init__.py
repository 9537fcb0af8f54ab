"""The loop and its parts. Nothing here knows about images."""
