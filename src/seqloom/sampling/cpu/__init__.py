"""The sampler on a CPU: Numba kernels over raw memory, and their launcher."""
