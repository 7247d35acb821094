"""Each module times one path beside its peers: `python -m benchmarks.sampling`."""
