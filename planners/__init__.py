"""Searches and comparisons over the simulator."""
