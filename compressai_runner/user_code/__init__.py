"""Imports the user's code as its authors run it, and finds the files that it consists of."""
