"""What the coders change in a model's `compress` and `decompress`, for the length of one call."""
