"""Everything optional."""
