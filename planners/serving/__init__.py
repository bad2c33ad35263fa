"""The search behind `roofcast plan`: the deployments that meet latency targets at the least cost.

Start with `plan.py`. It gives the layouts of `planners.space` to the best-first search of
`best_first.py`, which `min_cost.py` and `max_rate.py` specialise, and builds the `Plan` of
`results.py`. `shortfall.py` explains a search that found nothing. `mix.py` answers `--mix`.
"""
