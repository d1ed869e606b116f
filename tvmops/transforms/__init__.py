"""Maps functions to functions: reverse mode, forward mode and batching."""
