"""What stand-ins need to imitate whole tensors."""
