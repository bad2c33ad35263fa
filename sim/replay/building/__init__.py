"""Turns the traces of a job's ranks into one `TraceGraph`. Start at `assembly.py`.

Recorded times serve as evidence of what waited for what, and tell a call's own time from its
waiting. `queues.py` orders the GPU's work, `crossings.py` links its streams, `launches.py` and
`syncs.py` link it with the host, `threads.py` and `handoffs.py` lay out the host's side, and
`ranks.py` joins the collectives. They all add to a `draft.Draft`.
"""

from .assembly import build_graph

__all__ = ["build_graph"]
