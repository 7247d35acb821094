"""Rows to NumPy arrays that a model can train on."""
