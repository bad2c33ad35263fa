"""The memory of a serving engine, and what PyTorch and CUDA add to a count of tensors.

`kv_pool.py` finds how much KV cache an engine has left beside its weights, and `startup.py` whether
it starts. `overhead.py` learns from measured training runs what a count of tensors misses, and
gives a peak its interval. Where each tensor's lifetime is known from a trace, `timeline.py`
replays them through `allocator.py` instead. A training job's tensors are counted in
`estimators/training`.
"""
