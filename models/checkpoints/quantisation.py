"""The types in which a checkpoint stores its weights, from its `quantization_config`."""

import fnmatch
from collections.abc import Mapping
from typing import Any

from ..base.dtypes import DTYPE_ALIASES, LAYER_ROLES, Precision
from ..base.errors import InputError
from ..llm.architecture import Layer
from ..llm.blocks import SINGLE_GPU
from .config import Config

_SKIP_KEYS = (
    "modules_to_not_convert",
    "ignore",
    "ignored_layers",
    "exclude_modules",
    "llm_int8_skip_modules",
)
_FEED_FORWARDS = ("mlp", "feed_forward", "block_sparse_moe", "mixer")
# A module of each matrix, under the names that checkpoints use. A fused matrix goes by one part.
_MODULES = {
    "qkv": ["self_attn.q_proj", "self_attn.qkv_proj", "mixer.q_proj"],
    "attention_output": ["self_attn.o_proj", "mixer.o_proj"],
    "latent_down": ["self_attn.kv_a_proj_with_mqa"],
    "query_up": ["self_attn.q_b_proj", "self_attn.q_proj"],
    "latent_up": ["self_attn.kv_b_proj"],
    "index_query": ["self_attn.indexer.wq_b"],
    "index_key": ["self_attn.indexer.wk"],
    "mixer_in": [
        "linear_attn.in_proj_qkv",
        "linear_attn.in_proj_qkvz",
        "mixer.in_proj",
        "mamba.in_proj",
    ],
    "mixer_out": ["linear_attn.out_proj", "mixer.out_proj", "mamba.out_proj"],
    **{
        f"{role}_{side}": [
            f"{parent}.{child}{side}_proj" for parent in _FEED_FORWARDS for child in children
        ]
        for role, children in (
            ("mlp", [""]),
            ("experts", ["experts.0."]),
            ("shared_experts", ["shared_experts.", "shared_expert."]),
        )
        for side in ("up", "down")
    },
}


def stored_precision(config: Config, stack: tuple[Layer, ...]) -> Precision:
    base = DTYPE_ALIASES.get(str(config.get("dtype")), config.family["Dtype"])
    scheme = config.get("quantization_config")
    if not scheme:
        return Precision(base, kv=base)
    try:
        dtype, bits, column_bits, row_bits = _format(scheme)
        skipped = _Skipped([str(name) for key in _SKIP_KEYS for name in scheme.get(key) or []])
        if not 1 <= bits <= 16:
            raise ValueError(bits)
    except (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError):
        raise InputError(
            f"roofcast does not understand the quantization_config {scheme!r:.80}. "
            "Name the unquantised model, and give the type with --weight-dtype."
        ) from None
    matrices = {
        (index, matrix.name): matrix.role
        for index, layer in enumerate(stack)
        for block in layer
        for matrix in block.matrices(SINGLE_GPU)
        if matrix.role in LAYER_ROLES
    }
    spared = {
        (index, name)
        for index, name in matrices
        if skipped.has(index, _modules(name, has_mlp=(index, "mlp_up") in matrices))
    }
    roles = {role for place, role in matrices.items() if place not in spared}
    kv = "fp8" if scheme.get("kv_cache_quant_algo") or scheme.get("kv_cache_scheme") else base
    return Precision(
        base,
        dtype,
        frozenset(roles | {"output"} if scheme.get("lm_head") else roles),
        kv,
        bits=(bits, column_bits, row_bits),
        spared=frozenset(place for place in spared if matrices[place] in roles),
    )


def _modules(matrix: str, has_mlp: bool) -> list[str]:
    """The names that a matrix may have in its layer.

    Where a layer has a dense MLP too, that is the module `mlp`, and the experts lie beside it.
    """
    role, _, side = matrix.rpartition("_")
    if role == "experts" and has_mlp:
        return [f"experts.0.{side}_proj", f"moe.experts.0.{side}_proj"]
    return _MODULES[matrix]


def _grouped(bits: int, group: int | None, scale_bits: int) -> tuple[float, int]:
    """Bits for each weight and for each output. Without groups, an output has one scale."""
    return (bits + scale_bits / group, 0) if group and group > 0 else (bits, scale_bits)


def _format(scheme: Mapping[str, Any]) -> tuple[str, float, int, int]:
    """The type, and its bits for each weight, each output and each input of a matrix."""
    match scheme.get("quant_algo") or scheme["quant_method"]:
        case "FP8":
            return "fp8", 8, 0, 0
        case "NVFP4":
            return "nvfp4", *_grouped(4, scheme.get("group_size") or 16, 8), 0
        case "fp8" if block := scheme.get("weight_block_size"):
            return "fp8_block", *_grouped(8, block[0] * block[1], 32), 0
        case "fp8" | "fbgemm_fp8" as method:
            return "fp8", 8, 32 * (method != "fp8"), 0
        case "mxfp4":
            return "mxfp4", *_grouped(4, 32, 8), 0
        case "gptq" | "awq" as method:  # a 16-bit scale and a zero point; GPTQ lists inputs' groups
            bits = scheme["bits"]
            sizes = _grouped(bits, scheme.get("group_size", 128), 16 + bits)
            return "int8_weights" if bits == 8 else "int4", *sizes, 32 * (method == "gptq")
        case "bitsandbytes" if scheme.get("load_in_4bit"):
            scale_bits = 8 + 32 / 256 if scheme.get("bnb_4bit_use_double_quant") else 32
            return "nf4", 4 + scale_bits / 64, 0, 0
        case "bitsandbytes":
            return "int8_weights", 8, 32, 0
        case "compressed-tensors":
            return _compressed(next(iter(scheme["config_groups"].values())))
    raise ValueError(scheme)


def _compressed(group: Mapping[str, Any]) -> tuple[str, float, int, int]:
    weights = group["weights"]
    bits, size, block = (
        weights["num_bits"],
        weights.get("group_size"),
        weights.get("block_structure"),
    )
    if weights["type"] == "float" and bits == 4:
        return "mxfp4" if size == 32 else "nvfp4", *_grouped(4, size, 8), 0
    if weights["type"] == "float":
        dtype, size = ("fp8_block", block[0] * block[1]) if block else ("fp8", size)
    else:
        dtype = "int4" if bits < 8 else "int8" if group.get("input_activations") else "int8_weights"
    scale_bits = 16 + bits * (weights.get("symmetric") is False)
    return dtype, *_grouped(bits, size, scale_bits * (weights.get("strategy") != "tensor")), 0


class _Skipped:
    """The modules that a checkpoint leaves unquantised."""

    def __init__(self, patterns: list[str]) -> None:
        self._names: set[str] = set()
        self._globs: list[str] = []
        for pattern in patterns:
            pattern = pattern.replace("language_model.", "").replace("backbone.", "model.")
            if pattern.startswith("re:"):
                self._globs += _as_globs(pattern[3:])
            elif "*" in pattern:
                self._globs.append(f"*.{pattern}.*")
            else:
                self._names.add(pattern)

    def has(self, layer: int, modules: list[str]) -> bool:
        for module in modules if self._names or self._globs else []:
            name = f"model.layers.{layer}.{module}"
            words = name.split(".")
            parts = (".".join(words[i:j]) for j in range(len(words) + 1) for i in range(j))
            if not self._names.isdisjoint(parts) or any(
                fnmatch.fnmatchcase(f".{name}.", g) for g in self._globs
            ):
                return True
        return False


def _as_globs(expression: str) -> list[str]:
    """A file's regular expression is never run: it is read as globs, with one set of choices."""
    ending = "." if expression.endswith("$") else "*"
    text = expression.replace(".*", "*").replace("\\d+", "*").replace("\\", "").strip("^$")
    head, _, rest = text.partition("(")
    choices, _, tail = rest.partition(")")
    return [f"*{head}{choice}{tail}{ending}" for choice in choices.split("|")]
