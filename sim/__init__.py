"""Discrete-event simulations of what happens over time. They ask `estimators` for every cost.

- `core` has the clock, the links and the records that the others share.
- `engine` is one serving engine, modelled on vLLM: scheduler, KV cache and step loop.
- `compiled` is the serving simulator's event loop again, in C, for the designs that plans try.
- `serving` puts engines behind a router, feeds them a workload and finds their steady state.
- `metrics` turns a finished run into the answer of `roofcast simulate`.
- `training` simulates a training step, and queues of training jobs.
- `fleet` runs several services for hours under autoscaling, power caps and failures.

To learn the serving core, read `core/sequence.py`, then `kv_cache.py`, `scheduler.py` and
`replica.py` in `engine`, then `cluster.py` and `steady.py` in `serving`.
"""
