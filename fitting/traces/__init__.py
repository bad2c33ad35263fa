"""Turns the steps of a PyTorch trace into measurements of an engine's or a trainer's constants.

Start with `steps`, which sums a step's time by kind of kernel. `serving` and `training` set each
sum beside its estimate, once the checks in `comparisons` have found the step to be of that model.
"""
