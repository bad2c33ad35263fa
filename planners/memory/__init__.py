"""`roofcast memory`: whether a job fits its GPU and its node, and what to change if it does not.

Start at `preflight.py`, which builds the answer. `model.py` says what it needs to know of a job,
and `inference.py` and `training.py` supply that from the estimators. `grpo.py` adds what
generates on a trainer's GPUs, which `generator.py` sizes. `advice.py` and `changes.py`
search for sizes and options that fit. `traced.py` answers for a PyTorch module instead of a name,
`script/` for a Transformers model with its arguments, and `runnable.py` for
`roofcast models --gpu`.
"""
