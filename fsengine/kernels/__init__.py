"""Stateless numba kernels, log p-value functions and the shared array type."""
