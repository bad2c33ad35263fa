"""The time and memory of an operator graph."""
