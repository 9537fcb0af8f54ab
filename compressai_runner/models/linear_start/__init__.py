"""Starts a model's transforms as a block KLT, so that training begins from a working codec."""
