"""The description of a training job, and its arithmetic. Nothing here knows how fast a GPU is.

Start at `job.py`, which declares every option of a job. `defaults.py` adds a framework's defaults,
`stages.py` cuts the model into pipeline stages, `rank_parameters.py` counts what one rank holds,
and `passes.py` lists the kernels and collectives of a micro-batch. `cluster.py` describes the
nodes, and `campaign.py` the whole run.

A new training option is a field of `Training`. A new framework is a table in
`data/frameworks.toml`.
"""
