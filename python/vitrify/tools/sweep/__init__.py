"""What `vitrify bench` is made of. Only `trial`, which lives in a worker, needs PyTorch.

`worker` and `rounds` are the harness, which the project's own benchmarks use too.
"""
