"""PyTorch's side of a call on a GPU."""
