"""The work behind the commands that take measurements.

`refit.py`, `calibrate.py` and `predict.py` are named after their commands. `bounds.py` serves
`bound`, and `inspection.py` serves `inspect`. Start with `predict.py`.
"""
