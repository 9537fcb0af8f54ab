"""The `Result` type, its file, and the sets and measures that it speaks of."""
