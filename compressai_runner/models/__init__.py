"""What the runner needs to know about models: weights, entropy models, statistics."""
