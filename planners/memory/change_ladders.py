"""The kinds of change that lower a job's memory. Each is a ladder, from its mildest step up."""

from collections.abc import Iterator, Mapping
from typing import Any

from ...models.base.dtypes import DTYPES
from ...models.training.defaults import named_framework
from .model import MemoryModel

_MOST_GPUS = 1024
_NODE_GPUS = 8
_USUAL_FRACTION = 0.9
_OFFLOADS = ("optimizer", "optimizer+gradients+weights+activations")
_SMALLER_METHODS = {"full": ("lora", "qlora"), "dora": ("lora", "qlora"), "lora": ("qlora",)}

Options = Mapping[str, Any]
Ladder = list[Options]


def _doublings(options: Options, key: str, most: int = _MOST_GPUS) -> Ladder:
    sizes = (options.get(key, 1) * 2**power for power in range(1, most.bit_length()))
    return [{key: size} for size in sizes if size <= most]


def training_ladders(options: Options, needs: MemoryModel) -> Iterator[Ladder]:
    """Yield the changes for a training job, from the least disruptive kind."""
    for key, value in needs.savers.items():
        yield [{key: value}]
    if options.get("dp", 1) > 1:
        yield [{"zero": stage} for stage in range(options.get("zero", 0) + 1, 4)]
    if "offload" not in options:
        yield [{"offload": parts} for parts in _OFFLOADS]
    yield [{**more, "zero": 3} for more in _doublings(options, "dp")]
    if "tp" in named_framework(options).splits:
        yield _doublings(options, "tp", _NODE_GPUS)
    if options["train"] == "full" and options.get("optimizer", "adamw") in ("adam", "adamw"):
        yield [{"optimizer": "adamw8bit"}]
    if "weight_dtype" not in options:
        yield [{"train": method} for method in _SMALLER_METHODS.get(options["train"], ())]


def inference_ladders(options: Options, needs: MemoryModel) -> Iterator[Ladder]:
    """Yield the changes for inference, from the least disruptive kind."""
    if options.get("memory_fraction", 1) < _USUAL_FRACTION:
        yield [{"memory_fraction": _USUAL_FRACTION}]
    yield [{"max_num_seqs": limit} for limit in needs.lower_limits()]
    wider = _doublings(options, "tp", _NODE_GPUS)
    deeper = _doublings(options, "pp")
    yield wider + [{**width, **depth} for depth in deeper for width in [*wider[::-1], {}]]
    yield [{"kv_dtype": "fp8"}]
    if needs.needs_fp32:
        return
    bits = DTYPES[needs.weight_dtype].bits
    yield [
        {"weight_dtype": name} for name in ("bf16", "fp8", "int4") if DTYPES[name].bits < bits - 1
    ]
