"""Tasks, which say what one training step computes, and their losses."""
