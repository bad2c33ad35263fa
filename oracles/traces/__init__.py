"""Checks of how traces are read."""
