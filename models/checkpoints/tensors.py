"""Corrects the sizes that a config implies by the tensors that its checkpoint's files hold."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..base.dtypes import OTHER_ROLES, Precision
from ..llm.architecture import Architecture
from ..llm.blocks import SINGLE_GPU, Embedding, Tower
from ..llm.sizes import fullest_stage

# The tensors' names, in Transformers or in GGUF, for the roles that are sized apart from the rest.
_ROLES = {
    "embedding": re.compile(r"(^|\.)(embed_tokens|token_embd)\."),
    "output": re.compile(r"(^|\.)lm_head\.|^output\."),
    "experts": re.compile(r"\.experts\.|_exps\."),
}
_LAYER = re.compile(r"^(?:model\.layers|blk)\.(\d{1,9})\.")
_UNUSED = re.compile(
    r"^mtp\.|\.attn\.(masked_)?bias$|\.attention\.(masked_)?bias$|inv_freq$|^rope_f"
)


class Tensor(NamedTuple):
    """One tensor in the header of a safetensors or GGUF file."""

    name: str
    dtype: str
    values: int
    size_bytes: int


def loaded_tensors(tensors: Sequence[Tensor], layers: int) -> list[Tensor]:
    """The tensors that an engine loads. It skips multi-token prediction heads, which may be stored
    as further layers, and the masks and rotary tables that old files have."""
    return [
        tensor
        for tensor in tensors
        if not _UNUSED.search(tensor.name)
        and not ((found := _LAYER.match(tensor.name)) and int(found[1]) >= layers)
    ]


def main_dtype(tensors: Sequence[Tensor]) -> str:
    """The type that holds the most values."""
    values: Counter[str] = Counter()
    for tensor in tensors:
        values[tensor.dtype] += tensor.values
    return values.most_common(1)[0][0]


def with_stored_sizes(model: Architecture, tensors: Sequence[Tensor]) -> Architecture:
    """The model with a factor on each role's bytes, so that its weights add up to the files'.

    Roles are scaled apart because they are split over GPUs and offloaded in different ways.
    """
    computed = fullest_stage(model, SINGLE_GPU, model.precision).weights_by_role
    own_roles = computed.keys() & _ROLES.keys()
    stored: Counter[str] = Counter()
    for tensor in loaded_tensors(tensors, model.layers):
        role = next((role for role in _ROLES if _ROLES[role].search(tensor.name)), OTHER_ROLES)
        if model.embedding.tied and role in ("embedding", "output"):
            stored["output"] = tensor.size_bytes  # one matrix, even if the file has it twice
        else:
            stored[role if role in own_roles else OTHER_ROLES] += tensor.size_bytes
    factors = {role: stored[role] / computed[role] for role in own_roles if stored[role]}
    rest_bytes = sum(size for role, size in computed.items() if role not in factors)
    factors[OTHER_ROLES] = stored[OTHER_ROLES] / rest_bytes
    return replace(model, precision=replace(model.precision, stored=tuple(sorted(factors.items()))))


def weights_only(name: str, tensors: Sequence[Tensor]) -> Architecture:
    """The model of a file with no config: its weights are known, and nothing else is."""
    dtype = main_dtype(tensors) if main_dtype(tensors) in ("fp32", "fp16") else "bf16"
    model = Architecture(
        name,
        source=name,
        embedding=Embedding(0, 0),
        stack=(),
        outer=(Tower(0, sum(tensor.values for tensor in tensors)),),
        context=1,
        precision=Precision(dtype, kv=dtype),
        is_decoder=False,
        caveats=(f"{name} has no config.json beside it, so only its weights are counted.",),
    )
    # Without their names, all the tensors count, and under one role.
    return with_stored_sizes(model, [tensor._replace(name="") for tensor in tensors])
