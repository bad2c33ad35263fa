"""Guesses what every candidate needs, all at once and in closed form: a plan's second stage.

Start with `screening.py`, which turns the layouts of `planners.space` into candidates, each with a
guess of its replicas. `steps.py` has their step times as arrays, and `demand.py` sums up the
traffic. From those, `queueing.py` finds the highest rate at which each meets the targets, under the
batch limits that `pacing.py` suggests. The guesses only order and prune; simulation decides.
"""
