"""The host backend: vector code, generated at run time, on a pool of threads."""

from xnorm._host.short_rows import prepare

__all__ = ["prepare"]
