"""Reads rows of measurement tables as the operators, deployments and jobs that they describe.

Start with `serving.py`. A declared option is a column of the same name with no code here; any
other new column is a field of a row type, which `typed.py` reads. `replay.py` runs a serving row
in the simulator, and `observations.py` turns that run into something a fit can re-price quickly.
"""
