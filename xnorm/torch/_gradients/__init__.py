"""The derivatives of a call, for PyTorch's autograd."""
