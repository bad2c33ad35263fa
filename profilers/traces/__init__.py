"""Readers of GPU profilers' traces."""
