"""Simulations of a training step, and of a queue of training jobs.

Start at `ranks.py`, which runs the tasks of a `StepPlan` on one rank of each pipeline stage, in the
order that `schedules.py` gives. A new pipeline schedule goes there. `placement.py` divides a job
between two kinds of node, and `job_queue.py` shares GPUs between whole jobs.
"""
