"""Models of single kernels that only studies need.

Each module stands alone, with a `Setup` of a study's keys and a `run` that returns its figures.
`atomic_sum` is the shortest to start from.
"""
