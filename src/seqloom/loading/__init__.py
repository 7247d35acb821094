"""Where plans and arrays become tensors."""
