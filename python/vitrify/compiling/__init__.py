"""From a graph that PyTorch has traced to a function on tensors. `pipeline.py` has the steps."""
