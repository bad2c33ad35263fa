"""Serving engines, and the settings with which one of them runs a model.

A `Deployment` (`deployment.py`) holds the options as the user gives them. `resolve.py` fills in
the defaults of the engine's version (`engines.py`), giving an `EngineConfig` (`engine_config.py`),
which is all that the estimators and the simulator see of a replica. Start reading there, and go on
to `operators.py`, which lists the work of one step with the engine's choices from `kernels.py`.
`dispatch.py` has what data-parallel attention adds to that work, and to memory.

A fact about an engine is a key in `data/engines.toml` and a field of `EngineSpec`.

A new option belongs in a group of `mechanisms.py`. It then reaches the estimators and the simulator
with no further code, as `config.mechanisms.cache.block_tokens` does. Make it a field of
`Deployment` only if `resolve.py` must turn it into something else; it then needs a field of
`EngineConfig` too. Its spelling on an engine's command line goes in `planners/engines`.
"""
