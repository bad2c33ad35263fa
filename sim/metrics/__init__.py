"""Summaries of a serving simulation."""
