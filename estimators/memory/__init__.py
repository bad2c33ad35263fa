"""What PyTorch's allocator and the CUDA runtime add to a count of tensors.

`overhead.py` learns that from measured runs and gives a peak its interval; start there. Where each
tensor's lifetime is known from a trace, `timeline.py` replays them through `allocator.py` instead.
The tensors themselves are counted in `estimators/serving` and `estimators/training`.
"""
