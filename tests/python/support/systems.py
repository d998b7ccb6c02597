"""What differs between operating systems."""

import ctypes
import platform
import sys

import pytest

linux_only = pytest.mark.skipif(
    sys.platform != "linux", reason="needs Linux's /proc, its affinity or its limits on memory"
)


def keep_freed_memory():
    """glibc would return the references' temporaries to the system, and fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 256 << 20)
        mallopt(mmap_threshold, 32 << 20)
