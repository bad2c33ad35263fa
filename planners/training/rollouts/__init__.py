"""The search for a GRPO job, which generates its own data: where to generate, and how to train.

Start at `search.py`, which tries an engine on the trainer's GPUs and on each split of them.
`iteration.py` adds up the phases of an iteration, and `generation.py` times the first of them in
the serving simulator. `planners/memory/generator.py` has their memory.
"""
