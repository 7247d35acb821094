"""The sampler on CUDA: Triton kernels, and their launcher."""
