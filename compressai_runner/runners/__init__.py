"""The loop, put together with its components, callbacks and loggers."""
