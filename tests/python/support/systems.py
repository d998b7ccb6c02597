"""What differs between operating systems."""

import sys

import pytest

linux_only = pytest.mark.skipif(
    sys.platform != "linux", reason="needs Linux's /proc, its affinity or its limits on memory"
)
