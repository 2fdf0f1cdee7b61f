"""An inference compiler for PyTorch."""
