"""The tools that train with the Trainer of Transformers: itself, TRL, Axolotl and LLaMA-Factory.

One job may have a trainer's file, an accelerate file, a DeepSpeed config and a command.

1. `sources.py` gathers them, and spells their keys in one way.
2. `facts.py` applies the tables in `data/tools/`, in the order in which the tools merge them.
3. `options.py` works out what those facts mean together, such as whether there are master weights.
4. `model_code.py` adds what depends on the attention kernel and on the model.
"""

from .options import read, read_objects

__all__ = ["read", "read_objects"]
