"""Turns result files into a web page, and into figures and tables for a paper."""
