"""Measures this machine, and traces PyTorch modules.

`machine` is the `profile` command: it times the kernels of `microbenchmarks` and the copies of
`transfers` on a `backend`. `nvml` finds the GPUs and `sampler` reads their sensors, both without
torch. `lifetimes` and `operators` run a module on fake tensors, for its memory and its work,
with CUDA's casts from `autocast`. `loaded` reads a running script's model and data.
"""
