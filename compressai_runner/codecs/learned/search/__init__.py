"""A search at encode time, for latents that cost less than those of the analysis."""
