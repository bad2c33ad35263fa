"""Decides whether one serving design meets its latency targets under a load.

A trial is one simulation that stops as soon as too many requests are late. Start with `loads.py`:
a `Load` screens a design with a short trial and confirms it with a long one. `margins.py` allows
for sampling error, `sampling.py` shortens long traces, and `benchmark.py` designs the real
benchmark that would check a plan.
"""
