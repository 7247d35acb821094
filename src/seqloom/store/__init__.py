"""The format on disk: write, open, verify."""
