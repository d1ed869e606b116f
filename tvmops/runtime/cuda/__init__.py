"""Runs CUDA kernels through the driver alone: a GPU host needs no toolkit."""
