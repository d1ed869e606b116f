"""Calls compiled kernels. Nothing here needs TVM, a compiler or an operator's source."""
