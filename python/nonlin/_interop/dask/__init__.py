"""Dask's arrays."""
