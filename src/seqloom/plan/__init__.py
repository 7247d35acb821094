"""Lengths and groups to the examples of each batch. Knows no tokens and no torch."""
