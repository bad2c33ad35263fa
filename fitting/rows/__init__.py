"""Rows of measurement tables as the runs that they describe."""
