"""Moved to tests/support/stand_ins.py."""

from tests.support.stand_ins import cpu_tensors_as_cuda, driver_stubbed_out, patched  # noqa: F401
