"""GPUs, the memories and links around them, and their prices.

Start at `devices.Device`, a GPU's datasheet. `gpu_names` matches the names that clouds and drivers
use to the catalogue, `edits` derives hypothetical GPUs, and `mig` the slices of real ones.
`topology` gives the speed of a collective, and `tiers` the memories beyond the GPU's own.
`price_lists` has the `prices` of renting, from a list, from the shipped `instances` or from a
`skypilot` catalogue, and `bills` finds the instances that hold a deployment.

A new GPU is an entry in data/devices.toml and a row of data/prices.csv, and needs no code.
"""
