"""The choice of the GPUs that a training job rents.

A `Choice` is a search for layouts on one set of GPUs, with their rent. `instances.py` makes one
for each of a cloud's instance types that could be the cheapest.
"""
