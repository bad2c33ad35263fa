"""Confirms candidates by simulation, and answers `roofcast plan`: the last of its three stages.

Start with `plan.py`. It gives the screened candidates of a `question.py` to the best-first search
of `best_first.py`, which `min_cost.py` and `max_rate.py` specialise. `finalists.py` turns the
winners into the options of `results.py`. `shortfall.py` explains a search that found nothing, and
`mix.py` answers `--mix`.
"""
