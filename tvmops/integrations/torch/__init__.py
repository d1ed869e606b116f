"""PyTorch's tensors, autograd and compiler. Only `library.py` loads without PyTorch."""
