"""Kernels for reductions and norms."""
