"""The answers of `roofcast plan` and `roofcast allocate` as text.

`answer.py` puts a plan together from the parts in the other modules, and `curve.py` and
`allocation.py` each show an answer of their own.
"""
