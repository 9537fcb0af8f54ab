"""Reads other people's curves: bytes to grids or JSON, those to sheets, rows and curves."""
