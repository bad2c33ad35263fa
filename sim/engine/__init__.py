"""One serving engine, modelled on vLLM's. Read these three in order:

- `kv_cache.py` allocates and frees KV blocks and sequence slots.
- `scheduler.py` chooses each step's batch, and preempts when the KV cache is full.
- `replica.py` is the step loop. It prices the batch, and *leaps* over the steps that repeat it.

`decode_batch.py` keeps the running sums that make a leap cheap. `prefix_cache.py`, `adapters.py`
and `eviction.py` hold what sequences share, and `kv_connector.py` moves KV in and out.
`context.py` has what engines share: the clock, the records and the links to memory tiers.

A new scheduling policy is a subclass of `Scheduler`, as in `sglang_scheduler.py` and
`static_scheduler.py`, which `serving/replica_pool.py` then picks. A new eviction rule is a function
with the signature of `eviction.Eviction`.
"""
