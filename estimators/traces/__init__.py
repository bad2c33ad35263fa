"""How long a trace's kernels would take on another GPU, in another type or at another size.

Nothing here predicts a time afresh: each measured time is multiplied by a factor. Start with
`scaling`, whose factor is the ratio of two estimates. `typical` has the shapes that stand in for a
kernel of unknown shape, and `move` says which type each kernel would run in. `entries` sorts a
trace's kernels for those, and `transfers` its copies and collectives. `source` tells what made it.
"""
