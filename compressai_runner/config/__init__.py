"""Reading and checking configs. Nothing here imports torch, so mistakes are reported at once."""
