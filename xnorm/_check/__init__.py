"""What `python -m xnorm` checks, and how."""
