"""Runs a grid of scenarios in parallel, and resumes it after an interruption.

Start with `sweep.py`. It makes the points of `points.py`, skips those that `store.py` already has,
and gives the others to `workers.py`.
"""
