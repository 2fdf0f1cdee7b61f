"""Calling compiled code on PyTorch's tensors: weights, writes, gradients and fallbacks."""
