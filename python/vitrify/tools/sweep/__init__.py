"""What `vitrify bench` is made of. Only `trial`, a process of its own, needs PyTorch."""
