"""Operator graphs of workloads that are not language models.

Start with `builder`, whose tensors record the layers that PyTorch would run. `networks` and `scans`
use it to write each family of graphs, under the settings in `job`. `fusion` does what a compiler
would, and `passes` orders the blocks and finds their peak memory.

A new network of a known family is an entry of `data/graphs.toml`. A new family is a class in
`networks` and a row of `catalogue._FAMILIES`.
"""
