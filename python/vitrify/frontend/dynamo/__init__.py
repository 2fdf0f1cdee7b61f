"""The backend of `torch.compile`: from one of Dynamo's graphs to a function on tensors."""
