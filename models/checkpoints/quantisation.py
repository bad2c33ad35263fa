"""The types in which a checkpoint stores its weights, from its `quantization_config`."""

from collections.abc import Container, Mapping
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any, NamedTuple

from ..base.dtypes import DTYPE_ALIASES, LAYER_ROLES, Precision
from ..base.errors import InputError
from ..llm.architecture import Layer
from ..llm.blocks import SINGLE_GPU
from .config import CONVENTIONS, Config, as_table

_USUAL_GROUP = 128  # of GPTQ and AWQ, where the config names none


class _Format(NamedTuple):
    """A quantised type, and the bits that a matrix stores with its scales and zero points."""

    dtype: str
    weight_bits: float  # for each weight
    output_bits: int = 0  # for each output channel
    input_bits: int = 0  # for each input channel


def stored_precision(config: Config, stack: tuple[Layer, ...]) -> Precision:
    """The checkpoint's base type, its quantised type, and which matrices have which."""
    base = DTYPE_ALIASES.get(str(config.get("dtype")), config.family["Dtype"])
    scheme = config.get("quantization_config")
    if not scheme:
        return Precision(base, kv=base)
    try:
        stored = _format(scheme)
        skipped = [str(name) for key in CONVENTIONS["skip_keys"] for name in scheme.get(key) or []]
        if not 1 <= stored.weight_bits <= 16:
            raise ValueError(stored)
    except (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError):
        raise InputError(
            f"roofcast does not understand the quantization_config {scheme!r:.80}. "
            "Name the unquantised model, and give the type with --weight-dtype."
        ) from None
    # A matrix is known by its place: its layer's index and its name.
    role_at = {
        (index, matrix.name): matrix.role
        for index, layer in enumerate(stack)
        for block in layer
        for matrix in block.matrices(SINGLE_GPU)
        if matrix.role in LAYER_ROLES
    }
    skip_list = _SkipList(skipped)
    spared = {place for place in role_at if skipped and skip_list.has(_modules(place, role_at))}
    roles = {role for place, role in role_at.items() if place not in spared}
    return Precision(
        base,
        stored.dtype,
        roles=frozenset(roles | {"output"} if scheme.get("lm_head") else roles),
        kv="fp8" if scheme.get("kv_cache_quant_algo") or scheme.get("kv_cache_scheme") else base,
        bits=stored[1:],
        spared=frozenset(place for place in spared if role_at[place] in roles),
    )


def group_size(scheme: Mapping[str, Any]) -> int:
    """The inputs of a matrix that share one scale, which tensor parallelism must not split."""
    group = as_table(next(iter(as_table(scheme.get("config_groups")).values()), None))
    weights = as_table(group.get("weights")) or scheme
    block = weights.get("weight_block_size") or weights.get("block_structure")
    usual = _USUAL_GROUP if scheme.get("quant_method") in ("gptq", "awq") else 1
    size = block[-1] if isinstance(block, list) else weights.get("group_size", usual)
    return max(size, 1) if isinstance(size, int) else 1


def _format(scheme: Mapping[str, Any]) -> _Format:
    """ModelOpt names its format in `quant_algo`, and other tools in `quant_method`."""
    match scheme.get("quant_algo") or scheme["quant_method"]:
        case "fp8" if block := scheme.get("weight_block_size"):
            return _grouped("fp8_block", 8, block[0] * block[1], scale_bits=32)
        case "FP8" | "fp8":
            return _Format("fp8", 8)
        case "fbgemm_fp8":
            return _Format("fp8", 8, output_bits=32)
        case "NVFP4":
            return _grouped("nvfp4", 4, scheme.get("group_size") or 16, scale_bits=8)
        case "mxfp4":
            return _grouped("mxfp4", 4, 32, scale_bits=8)
        case "gptq" | "awq" as method:
            # A group has a 16-bit scale and a zero point. GPTQ also lists each input's group.
            bits = scheme["bits"]
            dtype = "int8_weights" if bits == 8 else "int4"
            stored = _grouped(dtype, bits, scheme.get("group_size", _USUAL_GROUP), 16 + bits)
            return stored._replace(input_bits=32) if method == "gptq" else stored
        case "bitsandbytes" if scheme.get("load_in_4bit"):
            # Double quantisation stores the scales in 8 bits, with a 32-bit one for 256 of them.
            scale_bits = 8 + 32 / 256 if scheme.get("bnb_4bit_use_double_quant") else 32
            return _Format("nf4", 4 + scale_bits / 64)
        case "bitsandbytes":
            return _Format("int8_weights", 8, output_bits=32)
        case "compressed-tensors":
            return _compressed_tensors(next(iter(scheme["config_groups"].values())))
    raise ValueError(scheme)


def _compressed_tensors(group: Mapping[str, Any]) -> _Format:
    weights = group["weights"]
    bits = weights["num_bits"]
    size = weights.get("group_size")
    if weights["type"] != "float":
        dtype = "int4" if bits < 8 else "int8" if group.get("input_activations") else "int8_weights"
    elif bits == 4:
        return _grouped("mxfp4" if size == 32 else "nvfp4", 4, size, scale_bits=8)
    elif block := weights.get("block_structure"):
        dtype = "fp8_block"
        size = block[0] * block[1]
    else:
        dtype = "fp8"
    zero_point_bits = bits if weights.get("symmetric") is False else 0
    scale_bits = 0 if weights.get("strategy") == "tensor" else 16 + zero_point_bits
    return _grouped(dtype, bits, size, scale_bits)


def _grouped(dtype: str, bits: int, group: int | None, scale_bits: int) -> _Format:
    """A format with a scale for each `group` weights or, without groups, for each output."""
    if group and group > 0:
        return _Format(dtype, bits + scale_bits / group)
    return _Format(dtype, bits, scale_bits)


def _modules(place: tuple[int, str], places: Container[tuple[int, str]]) -> list[str]:
    """The full names that the module of a matrix may have in a checkpoint."""
    layer, matrix = place
    names = CONVENTIONS["modules"][matrix]
    if (layer, "mlp_up") in places:
        names = CONVENTIONS["modules_beside_mlp"].get(matrix, names)
    return [f"model.layers.{layer}.{name}" for name in names]


class _SkipList:
    """The modules that a checkpoint leaves unquantised: names, globs or `re:` expressions."""

    def __init__(self, patterns: list[str]) -> None:
        self._names: set[str] = set()
        self._globs: list[str] = []
        for pattern in patterns:
            pattern = pattern.replace("language_model.", "").replace("backbone.", "model.")
            if pattern.startswith("re:"):
                self._globs += _as_globs(pattern.removeprefix("re:"))
            elif "*" in pattern:
                self._globs.append(f"*.{pattern}.*")
            else:
                self._names.add(pattern)

    def has(self, modules: list[str]) -> bool:
        """Whether it covers any of these. A plain name may be any run of a module's parts."""
        for module in modules:
            words = module.split(".")
            runs = (".".join(words[i:j]) for i, j in combinations(range(len(words) + 1), 2))
            is_named = not self._names.isdisjoint(runs)
            if is_named or any(fnmatchcase(f".{module}.", glob) for glob in self._globs):
                return True
        return False


def _as_globs(expression: str) -> list[str]:
    """A file's regular expression is never run: it is read as globs, with one set of choices."""
    ending = "." if expression.endswith("$") else "*"
    text = expression.replace(".*", "*").replace("\\d+", "*").replace("\\", "").strip("^$")
    head, _, rest = text.partition("(")
    choices, _, tail = rest.partition(")")
    return [f"*{head}{choice}{tail}{ending}" for choice in choices.split("|")]
