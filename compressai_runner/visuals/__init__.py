"""Pictures and figures of a codec at work."""
