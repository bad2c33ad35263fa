"""Turns measurements into calibrations, and replays measured runs to check them.

`solvers` has the one fitter and the cross-validation folds. `rows` reads the rows of measurement
tables as operators, deployments and jobs. `fits` has a module for each group of constants, and
`commands` puts them together. Start with `commands/refit.py`, which calls every fit in order.
"""
