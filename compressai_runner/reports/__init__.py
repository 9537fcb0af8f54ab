"""From result files to a page, and to figures and tables for a paper."""
