"""Builds each layer's blocks from a config.

Start at `read_stack` in `stack.py`. `kinds.py` says which kinds of block each layer has, and
`own_keys.py` which keys have another value there. The other modules have a reader for each kind.
"""
