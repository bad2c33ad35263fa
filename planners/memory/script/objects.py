"""Sorts the arguments of `memory` into a script's objects, and refuses what is none of them."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ....models.base.errors import InputError
from ....profilers.live.loaded import (
    is_a,
    is_transformers,
)

_ARGUMENT_KEYS = {"output_dir", "per_device_train_batch_size", "learning_rate", "bf16"}


class Script(NamedTuple):
    """What a script has. Only a running Trainer has the last two."""

    model: Any  # a name, a config or a module
    args: Any = None
    peft_config: Any = None
    inputs: Any = None
    loader: Any = None
    optimizer: Any = None

    @property
    def has_trainer(self) -> bool:
        """Whether any object says how the model is trained."""
        return self.args is not None or self.peft_config is not None


def gather_script(model: Any, second: Any, peft_config: Any, args: Any) -> Script:
    """The objects that `memory` is given. Its second argument is inputs, or one of the last two."""
    if is_a(second, "TrainingArguments") and args is None:
        second, args = None, second
    elif is_a(second, "PeftConfig") and not is_a(peft_config, "PeftConfig"):
        second, peft_config, args = None, second, args or peft_config
    if args is not None and not is_a(args, "TrainingArguments"):
        raise InputError(
            f"args is a {type(args).__name__}. Give TrainingArguments, or a config of TRL's."
        )
    if peft_config is not None and not is_a(peft_config, "PeftConfig"):
        raise InputError(
            f"peft_config is a {type(peft_config).__name__}. Give PEFT's, such as a LoraConfig."
        )
    if is_a(model, "Trainer"):
        raise InputError("model is a Trainer. Give its model and args, or add a FitCallback to it.")
    if _resembles_arguments(second):
        raise InputError(
            f"The second argument is a {type(second).__name__}. Give TrainingArguments, a config "
            "of TRL's, or a module's inputs. A trainer's file goes in config=, with no objects."
        )
    if not is_a(model, "Module"):
        if not (isinstance(model, str | os.PathLike) or is_transformers(model)):
            raise InputError(
                "model is neither a name, a path, a torch.nn.Module nor a Transformers config. "
                "Give one of them."
            )
        if second is not None:
            raise InputError(
                "example_inputs goes with a torch module. Give batch and context instead."
            )
    elif second is None and not is_transformers(model):
        raise InputError("A module needs example_inputs: a tensor, a tuple or a dict of them.")
    return Script(model, args, peft_config, second)


def _resembles_arguments(given: object) -> bool:
    """Whether this is the arguments' class, their file or a dict of them, and so not inputs."""
    if isinstance(given, Mapping):
        return not _ARGUMENT_KEYS.isdisjoint(given)
    return isinstance(given, type | str | os.PathLike)
