"""A static batch, whose equal requests start together. `estimate` answers for one.

`steps` prices its prefill and its decode at any number of sizes at once, and `knee` finds the size
past which its throughput hardly grows.
"""
