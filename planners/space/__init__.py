"""Lists the serving designs that a plan considers: the first of its three stages.

`search_space.py` says what the user allows. Start with `layouts.py`, which lists the ways to split
a replica over the GPUs of one type. `replicas.py` finds those that the engine would start, with the
help of `engine_settings.py`, and prices them. `candidates.py` has the designs made of them.
"""
