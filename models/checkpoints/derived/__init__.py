"""Derives the blocks of a family that `data/families.toml` lacks, from its class in Transformers.

Start at `derive_model` in `reader.py`. It starts a process of its own, `__main__.py`, which alone
imports torch: `building.py` builds the model on the meta device, where tensors have shapes but no
data, and `tracing.py` runs a forward pass and records it as the plain data of `steps.py`.

Back in the caller, `branches.py` splits each layer into the branches that leave the residual stream
and return to it, `attention.py`, `recurrent.py` and `feed_forward.py` find the blocks that each
branch is, `remainder.py` checks them against its weights, and `stack.py` adds up the model. Nothing
here knows a family by its name. `benchmarks/derived.py` counts how often the result is right.
"""
