"""Readers that turn a model's name or files into an architecture."""
