"""The commands that size and simulate serving."""
