"""What roofcast stores or returns.

`measurements` reads the tables of measured runs, `calibration` holds the constants that are fitted
to them, and `results` has the base class of every answer.
"""
