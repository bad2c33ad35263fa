"""One module for each group of a calibration's constants.

A `fit_` function starts afresh, for `refit`. An `adjust_` function moves an existing calibration
towards a user's few rows, for `calibrate`. Start with `footprint.py`, the smallest. A new constant
is a field in `models/records/calibration.py`, and a new group of them gets a module here.
"""
