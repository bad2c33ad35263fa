"""From a finished serving run to the answer of `roofcast simulate`.

Start at `summary.run_scenario`, which runs a scenario and returns a `Simulation` (`results.py`).
`activity.py` reads the engines' step logs for throughput, time and energy. `details.py` makes the
tables by request and over time, and `timeline.py` writes a trace for Perfetto. A new figure is a
field of `Simulation`, and a line in `run_scenario`.
"""
