"""The learned correction of a single kernel's time, which the steps of a model do not use.

`features` describes a kernel, `forest` evaluates the boosted trees, and `doublings` keeps their
answers from falling as a shape grows.
"""
