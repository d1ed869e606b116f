"""Compares compiled kernels with NumPy references."""
