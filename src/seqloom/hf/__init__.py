"""Trainer, generation and packing checks for transformers."""
