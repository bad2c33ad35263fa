"""The search for the fastest layout of a training job, which `roofcast train` runs.

Start at `plan.py`. `layouts.py` lists the ways to parallelise the job, `ranking.py` orders them in
closed form, and `search.py` goes down that list. Each layout that its framework starts becomes a
`Candidate`, which is sized and, if it fits, simulated. `results.py` describes the winners. If no
layout starts, `refusals.py` says why, and if none fits, `remedies.py` says what to change.

`renting/` chooses the GPUs on which that search runs, and `rollouts/` adds GRPO's generation to it.
A new dimension of the search is a field of `Layout`.
"""
