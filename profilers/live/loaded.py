"""Reads the objects of a running script: a Transformers model, its data, and its GPU's memory.

Objects are told by the names of their classes, so Transformers and PEFT are never imported. Nothing
that is read is changed.
"""

import json
import math
import random
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from .nvml import LocalGpu

_MOST_READ = 1000  # examples of a data set that computes each one when it is asked for
_ARROW_ROWS = 10_000  # read at once
_ARROW_MASKS = 64  # the first rows, whose masks tell whether a tokenizer padded them
# A sequence is one of these columns, after any prompt. TRL's releases differ in their names.
_PROMPTS = ("prompt_ids", "prompt_input_ids")
_SEQUENCES = ("input_ids", "chosen_ids", "rejected_ids", "chosen_input_ids", "rejected_input_ids")


class HfConfig(Protocol):
    """A model's config, `TrainingArguments` or a PEFT config, without importing their library."""

    def to_dict(self) -> dict[str, Any]: ...


def is_a(given: object, *names: str) -> bool:
    """Tell whether an object is an instance of a class with one of these names."""
    return any(kind.__name__ in names for kind in type(given).__mro__)


def is_transformers(given: object) -> bool:
    """Tell whether an object is the config of a Transformers model, or holds such a model."""
    return is_a(given, "PreTrainedConfig", "PretrainedConfig") or _pretrained(given) is not None


def _pretrained(given: Any) -> Any:
    """Return the Transformers model inside any wrappers, such as PEFT's and DDP's."""
    parts = given.modules() if is_a(given, "Module") else ()
    return next((part for part in parts if is_a(part, "PreTrainedModel")), None)


class LoadedModel(NamedTuple):
    """What a model's object shows. A config alone shows only the first four fields."""

    name: str
    config: dict[str, Any]  # as config.json would have it
    dtype: str | None  # of most of the weights that are not quantised, as torch names it
    attention: str | None
    peft: dict[str, Any] | None = None  # the config of its active adapter
    adapter_dtype: str | None = None
    recomputes: bool = False
    parameters: int | None = None  # without adapters; None where they are packed or flattened
    trained_share: float = 1


def read_model(given: Any) -> LoadedModel:
    """Return what a Transformers model or its config shows."""
    model = _pretrained(given)
    config = given if model is None else model.config
    document = json.loads(config.to_json_string(use_diff=False))
    name = config.name_or_path or type(config if model is None else model).__name__
    attention = getattr(config, "_attn_implementation", None)
    if model is None:
        return LoadedModel(name, document, document.get("dtype"), attention)

    adapters = getattr(model, "peft_config", None) or getattr(given, "peft_config", None) or {}
    active = getattr(given, "active_adapter", None)
    peft = adapters.get(active if isinstance(active, str) else next(iter(adapters), None))
    own, added = [], []
    for key, parameter in given.named_parameters():
        if adapters.keys().isdisjoint(key.split(".")):
            own.append(parameter)
        elif "lora_" in key:
            added.append(parameter)
    dtype = _commonest_dtype(own)
    # The class decides the head, and a subclass or a wrapper may have any name.
    classes = (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers"))
    kind = next((each for each in classes if "PreTrained" not in each.__name__), type(model))
    is_flat = any(getattr(parameter, "_fsdp_flattened", False) for parameter in own)
    values = sum(map(_values, own))
    trained = sum(_values(parameter) for parameter in own if parameter.requires_grad)
    return LoadedModel(
        name,
        document | {"architectures": [kind.__name__], "dtype": dtype},
        dtype,
        attention,
        peft.to_dict() if peft else None,
        _commonest_dtype(added),
        any(getattr(part, "gradient_checkpointing", False) is True for part in model.modules()),
        None if is_flat or document.get("quantization_config") else values,
        1 if is_flat else trained / max(values, 1),
    )


def _values(parameter: Any) -> int:
    """Return a parameter's size over all ranks. ZeRO 3 leaves an empty tensor in its place."""
    return int(getattr(parameter, "ds_numel", parameter.numel()))


def _commonest_dtype(parameters: list[Any]) -> str | None:
    values: Counter[str] = Counter()
    for parameter in parameters:
        is_packed = hasattr(parameter, "quant_state") or parameter.element_size() < 2
        if parameter.is_floating_point() and not is_packed:
            values[str(parameter.dtype).removeprefix("torch.")] += _values(parameter)
    return max(values, key=values.__getitem__, default=None)


class Longest(NamedTuple):
    """The tokens of a data set's longest padded example, and what else its lengths show."""

    tokens: int
    is_sampled: bool  # only a sample of the examples was read
    shortest_tokens: int  # 0 if the collator pads them all, or they were padded before


def longest_example(loader: Any) -> Longest | None:
    """Return the longest example of a data loader, or None if only consuming it would tell."""
    collator: Any = getattr(loader, "collate_fn", None)
    collator = getattr(collator, "data_collator", collator)  # the Trainer wraps the user's
    if getattr(collator, "padding", None) == "max_length" and getattr(collator, "max_length", 0):
        return Longest(collator.max_length, False, 0)
    data: Any = getattr(loader, "dataset", None)
    if is_a(data, "IterableDataset") or not (hasattr(data, "__len__") and len(data)):
        return None
    stride = 1
    if hasattr(data, "with_format") and data.format["type"] != "custom":
        lengths = _arrow_lengths(data)
        is_masked = _has_padding(data[:_ARROW_MASKS])
    else:
        stride = 1 if isinstance(data, list | tuple) else math.ceil(len(data) / _MOST_READ)
        with _random_state_kept():
            lengths, is_masked = set(), False
            for example in map(data.__getitem__, range(0, len(data), stride)):
                lengths |= _example_lengths(example)
                is_masked = is_masked or _has_padding(example)
    if not any(lengths):
        return None
    multiple = getattr(collator, "pad_to_multiple_of", None) or 1
    tokens = math.ceil(max(lengths) / multiple) * multiple
    return Longest(tokens, stride > 1, 0 if is_masked else min(lengths))


def _arrow_lengths(data: Any) -> set[int]:
    """Return the lengths in a Hugging Face data set, from its columns' offsets alone."""
    columns = [name for name in (*_PROMPTS, *_SEQUENCES) if name in data.column_names]
    lengths: set[int] = set()
    if not columns:
        return lengths
    for rows in data.select_columns(columns).with_format("arrow").iter(_ARROW_ROWS):
        arrays = {name: rows[name].combine_chunks() for name in columns}
        lengths |= _lengths({name: own.value_lengths().to_numpy() for name, own in arrays.items()})
    return lengths


def _example_lengths(example: object) -> set[int]:
    if not isinstance(example, Mapping):
        return set()
    names = (name for name in (*_PROMPTS, *_SEQUENCES) if name in example)
    return _lengths({name: _last_size(example[name]) for name in names})


def _has_padding(examples: object) -> bool:
    """Tell whether the attention mask of an example, or of several, hides any token."""

    def hides(mask: Any) -> bool:
        if getattr(mask, "is_meta", False):
            return False
        values = mask.tolist() if hasattr(mask, "tolist") else mask
        is_nested = len(values) and hasattr(values[0], "__len__")
        return any(map(hides, values)) if is_nested else not all(values)

    mask = examples.get("attention_mask") if isinstance(examples, Mapping) else None
    return mask is not None and hides(mask)


def _last_size(ids: Any) -> int:
    return int(ids.shape[-1] if hasattr(ids, "shape") else len(ids))


def _lengths(columns: Mapping[str, Any]) -> set[int]:
    """Return the tokens that sequences have, from each column's length or array of lengths."""
    prompt = sum(columns.get(name, 0) for name in _PROMPTS)
    wholes = (np.unique(prompt + columns[name]) for name in _SEQUENCES if name in columns)
    return {int(tokens) for whole in wholes for tokens in whole}


@contextmanager
def _random_state_kept() -> Iterator[None]:
    """Undo any draws of a data set that crops or augments at random."""
    import torch

    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


def _cuda() -> Any:
    """Return `torch.cuda` if this process already uses a GPU, and otherwise None."""
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_initialized() else None


def own_gpu(
    model: Any, optimizer: Any, context_bytes: float, is_all_counted: bool = False
) -> LocalGpu | None:
    """Return the GPU that this process uses, with what an estimate counts again taken as free.

    That is the CUDA context, the allocator's spare blocks, and the tensors of the model and of its
    optimizer, or with `is_all_counted` all this process's tensors.
    """
    if (cuda := _cuda()) is None:
        return None
    tensors = [*model.parameters(), *model.buffers()] if is_a(model, "Module") else []
    tensors += [tensor.grad for tensor in tensors if tensor.is_leaf]
    states = getattr(optimizer, "state", {}).values()
    tensors += [value for state in states for value in state.values()]
    on_gpus = [tensor for tensor in tensors if getattr(tensor, "is_cuda", False)]
    index = on_gpus[0].device.index if on_gpus else cuda.current_device()
    own_bytes = sum(tensor.nbytes for tensor in on_gpus if tensor.device.index == index)
    other_bytes = 0 if is_all_counted else max(cuda.memory_allocated(index) - own_bytes, 0)
    free_bytes, total_bytes = cuda.mem_get_info(index)
    free_bytes += round(context_bytes) + cuda.memory_reserved(index) - other_bytes
    return LocalGpu(cuda.get_device_name(index), "", total_bytes, min(free_bytes, total_bytes))


class MeasuredPeak(NamedTuple):
    """The most that PyTorch has held on this process's GPU."""

    allocated_bytes: int
    reserved_bytes: int


def measured_peak() -> MeasuredPeak | None:
    """Return the peak so far, or None without a GPU. PyTorch's counters are not reset."""
    cuda = _cuda()
    return MeasuredPeak(cuda.max_memory_allocated(), cuda.max_memory_reserved()) if cuda else None
