"""A GPU's streams, tensors and kernels."""
