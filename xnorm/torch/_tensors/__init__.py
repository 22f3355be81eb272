"""Tensors as a call's arrays: their checks, their memory, and the routes to a result."""
