"""Explains a replayed trace: what bounds each step, and which changes are worth most.

Start at `diagnose.py`, which replays a run's traces and fills in `results.py`. `limits.py` says
what bounds each node, and `path.py` adds that up along the critical path. `ranks.py` finds who
waits for whom. `stalls.py`, `kernels.py` and `changes.py` price edits by replaying them with
`trials.py`, and `remedies.py` says how to make a change.
"""
