"""PyTorch's tensors, autograd and compiler. It is imported when a call first meets a tensor."""
