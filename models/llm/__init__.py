"""A language model as layers of blocks, with the weights, operators and state of each on one GPU.

Nothing here knows a GPU, an engine or a model's name. Read `blocks.py` first, then
`architecture.py`, which stacks blocks into a model, and `sizes.py`, which adds up their bytes.
The block kinds are in `attention.py`, `sparse.py`, `recurrent.py`, `feed_forward.py` and
`residual.py`.

To add a block kind:

1. Subclass `Block` as a frozen dataclass in one of those modules, or in one of its own.
   Override what applies to it; each method gives one GPU's share.
   - `matrices` and `vector_parameters` give its weights. Its parameter count, its bytes in any
     precision and its GEMMs follow from them.
   - `values_moved` gives its elementwise kernels, and `sequence_operators` the work that grows
     with each sequence's length. Override `operators` only for work of another kind.
   - `state` gives what a sequence keeps between steps: one KV cache, or recurrent state. A layer
     with several caches has a block for each.
   - `saved_activations` gives what training keeps for the backward pass.
   - `knots` gives the lengths at which its work stops growing, and `splits_over` the degrees of
     tensor parallelism that it allows.
2. Build it from a config.json in `models/checkpoints/layers/`, switch it on with a trait in
   `data/families.toml`, and name its matrices' modules in `data/modules.toml`.

`tests/models/checkpoints/test_hf_reader.py` then checks its parameters against Transformers.
"""
