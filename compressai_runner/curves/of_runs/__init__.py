"""Turns runs into curves, and says which runs are left out."""
