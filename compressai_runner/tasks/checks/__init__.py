"""What the image task tries before a run starts, and how it words the faults."""
