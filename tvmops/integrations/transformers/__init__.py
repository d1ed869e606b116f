"""Finds the parts of a Hugging Face model that tvmops has kernels for, and replaces them."""
