"""Turns the steps of a PyTorch trace into measurements of an engine's or a trainer's constants.

Start with `steps`, which sums a step's time by kind of kernel. `serving` and `training` set each
sum beside its estimate, as a `Comparison`, once `checks` has found that the step is of that model.
"""
