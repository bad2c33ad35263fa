"""The choice of the GPUs that a training job rents: their type, their number and their instances.

`offers.py` lists what can be rented. A `Choice` is a search for layouts on one offer, and
`costs.py` gives the time and the cost of a run on it. `market.py` finds the cheapest offer while
it searches as few as it can, and `shortlist.py` asks it for all that an answer shows.
"""
