"""The clock, the links and the records that the serving simulations are built from.

Start with `sequence.py`, which is a request as an engine sees it. `events.py` is the thin layer
over SimPy, and says in which order simultaneous events happen. `links.py` moves bytes, and
`records.py` has what a run leaves behind.
"""
