"""Corrects the sizes that a config implies by the tensors that its checkpoint's files hold."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..base.dtypes import OTHER_ROLES, Precision
from ..llm.architecture import Architecture
from ..llm.blocks import SINGLE_GPU, DraftInput, Embedding, Tower
from ..llm.feed_forward import Experts
from ..llm.sizes import fullest_stage

# The tensors' names, in Transformers or in GGUF, for the roles that are sized apart from the rest.
_ROLES = {
    "towers": re.compile(
        r"^(model\.)?(visual|(vision|audio)(_\w+)?|embed_(vision|audio)|\w+_projector|aligner)\."
    ),
    "embedding": re.compile(r"(^|\.)(embed_tokens|token_embd)\."),
    "output": re.compile(r"(^|\.)lm_head\.|^output\."),
    "experts": re.compile(r"\.experts\.|_exps\."),
}
_LAYER = re.compile(r"^(?:(?:model|language_model|backbone)\.)*(?:layers|blk)\.(\d{1,9})\.")
# A prediction (MTP) head is stored under such a name, or else as further layers.
_PREDICTION = re.compile(r"^(?:(?:model|language_model)\.)*mtp(?:_layers)?\.(?:layers\.)?(\d+\.)?")
_UNUSED = re.compile(r"\.attn\.(masked_)?bias$|\.attention\.(masked_)?bias$|inv_freq$|^rope_f")
_SCALES = re.compile(r"[._]scales?(_inv)?$")
_EXPERT = re.compile(r"\.experts\.(\d{1,9})\.")
_TABLE_COPY = re.compile(r"\.(embed_tokens|shared_head\.head)\.weight$")


class Tensor(NamedTuple):
    """One tensor in the header of a safetensors or GGUF file."""

    name: str
    dtype: str
    values: int
    size_bytes: int


def loaded_tensors(tensors: Sequence[Tensor], layers: int) -> list[Tensor]:
    """The tensors that an engine loads. It skips prediction layers, and the masks and rotary
    tables that old files have."""
    return [
        tensor
        for tensor in tensors
        if not _UNUSED.search(tensor.name) and _prediction_layer(tensor.name, layers) is None
    ]


def _prediction_layer(name: str, layers: int) -> str | None:
    """The prediction layer that a tensor is in, which is "" for their common parts, or None."""
    if found := _PREDICTION.match(name):
        return found[1] or ""
    found = _LAYER.match(name)
    return found[1] if found and int(found[1]) >= layers else None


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
        if role == "towers" and role not in own_roles and not model.takes_images:
            continue  # The config is of the language model alone, which is all that is loaded.
        if model.embedding.tied and role in ("embedding", "output"):
            stored["output"] = tensor.size_bytes  # one matrix, even if the file has it twice
        else:
            stored[role if role in own_roles else OTHER_ROLES] += tensor.size_bytes
    factors = {role: stored[role] / computed[role] for role in own_roles if stored[role]}
    rest_bytes = sum(size for role, size in computed.items() if role not in factors)
    factors[OTHER_ROLES] = stored[OTHER_ROLES] / rest_bytes
    return replace(model, precision=replace(model.precision, stored=tuple(sorted(factors.items()))))


def with_total_size(model: Architecture, names: Collection[str], total_bytes: int) -> Architecture:
    """The model with its layers scaled so that the tensors of these names take `total_bytes`.

    An index has no tensor's own size, so those of the prediction layers are computed. The
    embeddings and towers are taken as the config describes them.
    """
    computed = fullest_stage(model, SINGLE_GPU, model.precision).weights_by_role
    known = computed.keys() & {"embedding", "output", "towers"}
    known_bytes = sum(computed[role] for role in known)
    outside_bytes = known_bytes + prediction_bytes(model, names)
    if model.embedding.tied and any(map(_ROLES["output"].search, names)):
        outside_bytes += computed["output"]  # The files have this matrix twice.
    layers_bytes = sum(computed.values()) - known_bytes
    if total_bytes <= outside_bytes or not layers_bytes:
        return model
    factors = dict.fromkeys(known, 1.0) | {
        OTHER_ROLES: (total_bytes - outside_bytes) / layers_bytes
    }
    return replace(model, precision=replace(model.precision, stored=tuple(sorted(factors.items()))))


def prediction_bytes(model: Architecture, names: Iterable[str]) -> float:
    """The bytes of the prediction layers among a checkpoint's tensors, from their names alone."""
    layers: dict[str, list[str]] = defaultdict(list)
    for name in names:
        if layer := _prediction_layer(name, model.layers):
            layers[layer].append(name)
    return sum(_prediction_layer_bytes(model, own_names) for own_names in layers.values())


def _prediction_layer_bytes(model: Architecture, names: Sequence[str]) -> float:
    """It is like the model's last layer with experts, or without, and may repeat the embeddings."""
    plain = Precision(model.precision.base)
    is_quantised = any(map(_SCALES.search, names))
    types = model.precision.in_layer(model.layers) if is_quantised else plain
    has_experts = any(map(_ROLES["experts"].search, names))
    experts = len({found[1] for found in map(_EXPERT.search, names) if found})
    alike = (
        layer
        for layer in reversed(model.stack)
        if any(isinstance(block, Experts) for block in layer) == has_experts
    )
    size_bytes = 0.0
    for block in next(alike, model.stack[-1]):
        if isinstance(block, Experts):
            block = replace(block, experts=experts or block.experts * has_experts)
        size_bytes += sum(map(types.matrix_bytes, block.matrices(SINGLE_GPU)))
    table = model.embedding.matrices(SINGLE_GPU)[0]
    (joint,) = DraftInput(model.embedding.hidden).matrices(SINGLE_GPU)
    tables = sum(bool(_TABLE_COPY.search(name)) for name in names)
    return size_bytes + plain.matrix_bytes(joint) + tables * plain.matrix_bytes(table)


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
