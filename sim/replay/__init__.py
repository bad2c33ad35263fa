"""Replays a recorded trace from its dependencies, so that it can be changed and run again.

`building` turns the traces of a job's ranks into the `TraceGraph` of `graph.py`, and `run.py` gives
a graph's `Schedule`. Everything else edits a graph and returns a new one.
"""
