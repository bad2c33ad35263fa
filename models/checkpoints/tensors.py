"""The tensors that a checkpoint's files hold, set beside what its config implies."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..base.dtypes import OTHER_ROLES, Precision
from ..llm.architecture import Architecture
from ..llm.blocks import SINGLE_GPU, Embedding, Tower
from ..llm.sizes import fullest_stage

_ROLES = {
    "embedding": re.compile(r"(^|\.)(embed_tokens|token_embd)\."),
    "output": re.compile(r"(^|\.)lm_head\.|^output\."),
    "experts": re.compile(r"\.experts\.|_exps\."),
}
_LAYER = re.compile(r"^(?:model\.layers|blk)\.(\d{1,9})\.")
# Engines skip these: extra heads that predict further tokens, and masks that old files stored.
_UNUSED = re.compile(
    r"^mtp\.|\.attn\.(masked_)?bias$|\.attention\.(masked_)?bias$|inv_freq$|^rope_f"
)


class Tensor(NamedTuple):
    name: str
    dtype: str
    values: int
    size_bytes: int


def loaded(tensors: Sequence[Tensor], layers: int) -> list[Tensor]:
    """Those that an engine loads."""
    return [
        tensor
        for tensor in tensors
        if not _UNUSED.search(tensor.name)
        and not ((found := _LAYER.match(tensor.name)) and int(found[1]) >= layers)
    ]


def main_dtype(tensors: Sequence[Tensor]) -> str:
    values: Counter[str] = Counter()
    for tensor in tensors:
        values[tensor.dtype] += tensor.values
    return values.most_common(1)[0][0]


def with_stored_sizes(model: Architecture, tensors: Sequence[Tensor]) -> Architecture:
    """Scaled so that its weights add up to the files' bytes, and split over GPUs as theirs do."""
    computed = fullest_stage(model, SINGLE_GPU, model.precision).weights_by_role
    own_roles = computed.keys() & _ROLES.keys()
    stored: Counter[str] = Counter()
    for tensor in loaded(tensors, model.layers):
        role = next(
            (role for role, name in _ROLES.items() if name.search(tensor.name)), OTHER_ROLES
        )
        if model.embedding.tied and role in ("embedding", "output"):
            stored["output"] = tensor.size_bytes  # one matrix, even if the file has it twice
        else:
            stored[role if role in own_roles else OTHER_ROLES] += tensor.size_bytes
    factors = {role: stored[role] / computed[role] for role in own_roles if stored[role]}
    rest_bytes = sum(size for role, size in computed.items() if role not in factors)
    factors[OTHER_ROLES] = stored[OTHER_ROLES] / rest_bytes
    return replace(model, precision=replace(model.precision, stored=tuple(sorted(factors.items()))))


def weights_only(name: str, tensors: Sequence[Tensor]) -> Architecture:
    """A file with no config: its weights are known, and nothing else is."""
    values = sum(tensor.values for tensor in tensors)
    dtype = main_dtype(tensors) if main_dtype(tensors) in ("fp32", "fp16") else "bf16"
    caveat = f"{name} has no config.json beside it, so only its weights are counted."
    blocks = (Embedding(0, 0), (), (Tower(0, values),))
    model = Architecture(
        name, name, *blocks, 1, Precision(dtype, kv=dtype), False, caveats=(caveat,)
    )
    return with_stored_sizes(model, [tensor._replace(name="") for tensor in tensors])
