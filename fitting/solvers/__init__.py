"""The numerical methods that every fit shares.

Start with `levels.py`, the one fitter. `priors.py` builds its levels and its constraints, and
`folds.py` leaves groups of rows out to measure prediction intervals.
"""
