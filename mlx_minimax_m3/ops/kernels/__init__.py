"""Launches of the Metal kernels."""
