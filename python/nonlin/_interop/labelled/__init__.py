"""The arrays of pandas and xarray."""
