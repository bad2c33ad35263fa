"""A whole deployment: pools of engines behind a router, fed by a workload.

Start at `cluster.simulate`, which takes a `Design` (`design.py`) and a workload and gives a `Run`
(`run.py`). `steady.py` wraps it for traffic that goes on for ever, and lengthens the warm-up until
the run has settled. `replica_pool.py` builds the engines, and `disaggregation.py` joins a prefill
pool to a decode pool. A new routing policy goes in `routers.py`. `compiled_run.py` runs the same
in C where it can, and `clients.py` has what the two loops share.
"""
