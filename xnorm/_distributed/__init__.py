"""Calls whose slices lie in pieces, on several chunks or ranks."""
