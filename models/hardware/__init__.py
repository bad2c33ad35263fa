"""GPUs, the memories and links around them, and their prices.

Start at `devices.Device`, a GPU's datasheet. `gpu_names` matches the names that clouds and drivers
use to the catalogue, and `edits` derives hypothetical GPUs and MIG instances. `topology` gives the
speed of a collective, `tiers` the memories beyond the GPU's own, and `prices` the cost of renting.

A new GPU is an entry in data/devices.toml and a row of data/prices.csv, and needs no code.
"""
