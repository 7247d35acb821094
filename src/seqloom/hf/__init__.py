"""Trainer, generation and packing checks for transformers."""

from seqloom.hf.generation import SamplerProcessor, generate

__all__ = ["SamplerProcessor", "generate"]
