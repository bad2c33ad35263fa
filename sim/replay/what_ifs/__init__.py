"""Edits of a trace's graph, each of which returns a new graph, so that they combine.

`applying.py` makes those that a `WhatIf` asks for. `host.py` changes the launching of work,
`stalls.py` removes waits, and `speed_ups.py` shortens kernels by name. `chains.py` finds what
`fusion.py` fuses, and `traffic.py` its bytes. `tensors.py` and `batch.py` find what follows the
batch, and `cpu.py` what that costs on a CPU. `overhead.py` takes out the profiler's own time, and
`columns.py` looks up facts for each node.
"""
