"""Reading and scoring raw video."""
