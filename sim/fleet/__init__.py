"""Several services over hours or days, under autoscaling, power caps, GPU sharing and failures.

Each service is a `serving.cluster.Cluster`, and all of them run on one clock. Start at
`summary.run_fleet`. It resolves the services (`tenants.py`), and runs `simulation.py`, which puts
them on GPUs (`placement.py`) and stops at every tick to call the controllers. Those read and act
through `views.py`. `managed_pool.py` starts, drains and caps replicas, `outages.py` breaks them,
and `meters.py` counts power and cost. A new built-in controller goes in `controllers.py`.
"""
