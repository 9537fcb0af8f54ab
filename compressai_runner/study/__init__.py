"""A study: a grid of ordinary runs, from the config to the report."""
