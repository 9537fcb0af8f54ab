"""Small utilities that the rest of the package shares."""
