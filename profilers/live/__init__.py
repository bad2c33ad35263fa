"""Measurements of this machine, and traces of torch modules."""
