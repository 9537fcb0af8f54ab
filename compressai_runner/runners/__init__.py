"""The runners, which join the training loop to its components, callbacks and loggers."""
