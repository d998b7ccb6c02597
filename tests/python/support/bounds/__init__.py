"""The sweep of arrays/test_bounds.py."""
