"""The numerical methods that every fit shares.

Start with `levels.py`, the one fitter. `orders.py` builds its constraints between GPUs, and
`folds.py` leaves groups of rows out to measure prediction intervals.
"""
