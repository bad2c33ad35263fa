"""Python that loads a Hugging Face model as it was sized: its types, attention and adapters."""

from collections.abc import Mapping

from ...models.llm.blocks import Attention, LatentAttention, Mlp
from ...models.training.job import LORA_TARGETS
from ...models.training.rank_parameters import BITSANDBYTES_DTYPES, TRAINABLE_DTYPES
from .rows import Rows, Run, filled

TORCH_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "tf32": "float32"}
_DEQUANTISERS = {"mxfp4": "Mxfp4Config", "fp8_block": "FineGrainedFP8Config"}
_LATENT_MODULES = {"q": ["q_proj", "q_b_proj"], "k": ["kv_b_proj"], "v": ["kv_b_proj"]}
_EXPERT_PARAMETERS = {"gate": "gate_up_proj", "up": "gate_up_proj", "down": "down_proj"}
_LIGER_LAYER_KERNELS = ("rms_norm", "rope", "swiglu", "geglu")
_WIDEST_LINE = 96


class Code(str):
    """Python source, which is printed as it stands where other text would be quoted."""

    def __repr__(self) -> str:
        return str(self)


def call(function: str, keywords: Mapping[str, object], *arguments: object) -> Code:
    """Return the source of a call, with one argument a line if it is long."""
    parts = [*map(repr, arguments), *(f"{name}={value!r}" for name, value in keywords.items())]
    line = f"{function}({', '.join(parts)})"
    if len(line) <= _WIDEST_LINE - len("model = ") and "\n" not in line:
        return Code(line)
    indented = (part.replace("\n", "\n    ") for part in parts)
    return Code("\n".join([f"{function}(", *(f"    {part}," for part in indented), ")"]))


def _is_dequantised(run: Run) -> bool:
    stored = run.model.precision.quantised
    return stored is not None and stored != run.precision.quantised


def _quantisation(run: Run) -> Code | None:
    stored, sized = run.model.precision.quantised, run.precision.quantised
    if stored in _DEQUANTISERS and not sized:
        return call(f"transformers.{_DEQUANTISERS[stored]}", {"dequantize": True})
    if sized == stored or sized not in BITSANDBYTES_DTYPES:
        return None
    if sized == "int8_weights":
        return call("transformers.BitsAndBytesConfig", {"load_in_8bit": True})
    compute = TORCH_DTYPES[run.half_dtype or "fp32"]
    keywords = {
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": compute,
    }
    if run.job.zero == 3:  # only weights that are packed into floats can be sharded
        keywords["bnb_4bit_quant_storage"] = compute
    return call("transformers.BitsAndBytesConfig", keywords)


def _attention(run: Run) -> str | None:
    """The default kernel has no sinks, and a model with them would fall back to eager attention."""
    if run.job.attention == "eager":
        return "eager"
    return "flex_attention" if run.has_sinks else None


def _target_modules(run: Run) -> str | list[str]:
    if set(run.job.lora_modules) == set(LORA_TARGETS):
        return "all-linear"
    is_latent = run.blocks(LatentAttention) and not run.blocks(Attention)
    names = [
        module
        for target in run.job.lora_modules
        if target not in _EXPERT_PARAMETERS or run.blocks(Mlp)
        for module in (is_latent and _LATENT_MODULES.get(target)) or [f"{target}_proj"]
    ]
    return list(dict.fromkeys(names))


def _target_parameters(run: Run) -> list[str] | None:
    """Experts are parameters of one module, not linear layers."""
    names = {
        _EXPERT_PARAMETERS[name] for name in run.job.lora_modules if name in _EXPERT_PARAMETERS
    }
    return [f"experts.{name}" for name in sorted(names)] if names and run.model.experts else None


_LOADING: Rows = {
    "dtype": lambda r: TORCH_DTYPES[r.precision.base],
    "attn_implementation": _attention,
    "quantization_config": _quantisation,
}
_ADAPTERS: Rows = {
    "r": lambda r: r.job.lora_rank,
    "target_modules": _target_modules,
    "target_parameters": _target_parameters,
    "use_dora": lambda r: r.job.train == "dora",
}

RULES: Rows = {
    "Transformers cannot train through weights in {job.weight_dtype}. Drop --weight-dtype, or "
    "use nf4.": lambda r: r.precision.quantised and r.precision.quantised not in TRAINABLE_DTYPES,
    "PEFT has no DoRA for the experts of {model.name}. Use --lora-targets q+k+v+o, or lora.": (
        lambda r: r.job.train == "dora" and _target_parameters(r)
    ),
}

START_RULES: Rows = {
    "--framework {job.framework} is sized with data parallelism alone. Drop --tp, --pp, --cp and "
    "--ep, or use --framework megatron or torchtitan.": lambda r: (
        r.job.gpus > r.job.dp or r.job.ep > 1
    ),
}

OMISSIONS: Rows = {
    "{job.recompute} recomputation": lambda r: r.job.recompute in ("selective", "sqrt"),
    "offloaded activations": lambda r: (
        "activations" in r.job.offloaded
        and (r.job.recompute != "full" or r.job.offloaded["activations"] == "nvme")
    ),
    "the {job.loss} loss": lambda r: r.job.loss == "chunked" or r.job.is_contrastive,
    "{job.dtype}": lambda r: r.job.dtype in ("fp8", "nvfp4"),
    "a 16-bit copy of the checkpoint": lambda r: (
        _is_dequantised(r)
        and (r.precision.quantised or r.model.precision.quantised not in _DEQUANTISERS)
    ),
    "a checkpoint in {job.weight_dtype}": lambda r: (
        r.precision.quantised not in (None, r.model.precision.quantised, *BITSANDBYTES_DTYPES)
    ),
}


def liger_kernels(run: Run) -> dict[str, bool] | None:
    """Return the kernels that differ from Liger's defaults, or None if the job uses none."""
    job = run.job
    if not job.fused_ops and job.loss not in ("fused", "fused_linear"):
        return None
    kernels = {} if job.fused_ops else dict.fromkeys(_LIGER_LAYER_KERNELS, False)
    if job.loss != "fused_linear":
        kernels |= {"fused_linear_cross_entropy": False, "cross_entropy": job.loss == "fused"}
    return kernels


def imports(run: Run) -> list[str]:
    """Return the modules that `loading_lines` uses."""
    return ["transformers"] if run.job.train == "full" else ["peft", "transformers"]


def loading_lines(run: Run) -> list[str]:
    """Return statements that leave the model, with any adapters, in the variable `model`."""
    kind = "AutoModelForCausalLM" if run.model.is_decoder else "AutoModel"
    if run.model.fills_masks:
        kind = "AutoModelForMaskedLM"
    loading = call(f"transformers.{kind}.from_pretrained", filled(_LOADING, run), run.model.source)
    if run.job.train == "full":
        return [f"model = {loading}"]
    adapters = call("peft.LoraConfig", filled(_ADAPTERS, run))
    narrow = {} if run.dtypes.trained == "fp32" else {"autocast_adapter_dtype": False}
    adapting = call("peft.get_peft_model", narrow, Code("model"), adapters)
    return [f"model = {loading}", f"model = {adapting}"]
