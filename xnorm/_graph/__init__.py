"""Expressions: how a function is traced into one, its derivatives, and the recipe of a call."""
