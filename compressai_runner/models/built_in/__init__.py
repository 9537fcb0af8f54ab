"""The models that come with the runner."""
