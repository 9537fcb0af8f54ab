"""Reading and scoring still images."""
