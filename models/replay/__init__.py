"""The description of a replay: `what_if.py` declares the changes to try on a recorded trace."""
