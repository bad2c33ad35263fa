"""Lists the serving designs that a plan considers, and prices them in closed form.

`search_space.py` says what the user allows. Start with `layouts.py`: for each GPU type and degree
of tensor parallelism, it makes the candidates of `candidates.py`, which differ in batch limits,
precision, host cache and disaggregation. `engine_settings.py` makes sure that each would start, and
`pacing.py` suggests its batch limits. `sim/serving/fluid.py` bounds its throughput.
"""
