"""The replacements for the normalization modules of `torch.nn`."""
