"""Questions that are answered by planning several times.

`curve.py` traces speed against cost, by simulating what `proposals.py` reads from the screen.
`savings.py` finds what a change to a question would save, and `break_even.py` the load from which
renting beats a hosted API. Both search the candidates of `rivals.py`.

`allocation.py` fits the services that `services.py` reads onto a fixed pool of GPUs. It plans each
on each GPU type, `assignment.py` chooses among those, and `packing.py` places the replicas.
"""
