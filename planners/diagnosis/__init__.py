"""Explains a replayed trace: what bounds each step, and which changes are worth most.

Start at `planners/diagnosis/results.py`.
"""
