"""Simulates a full disk."""

import resource
from contextlib import contextmanager


@contextmanager
def limit_file_size(size):
    """Makes this process's writes fail once a file reaches `size` bytes."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
