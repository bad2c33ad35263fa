"""What to do in PyTorch or in an inference engine, to make each change that the replay can try."""

from typing import NamedTuple


class Remedy(NamedTuple):
    """The name of a change, and how it is made. Braces are filled in from the trace."""

    name: str
    in_pytorch: str
    in_engine: str | None = None  # where an engine differs


CUDA_GRAPHS = Remedy(
    "Launch with CUDA graphs",
    'Use torch.compile(mode="reduce-overhead") or torch.cuda.graph. Shapes must stay fixed.',
    "Drop vLLM's --enforce-eager or SGLang's --disable-cuda-graph, and capture steps this large.",
)
HOST = Remedy(
    "Halve the host's time",
    "Do less in Python between operators, use fused optimizers, or take a CPU with faster cores.",
    "Turn on asynchronous scheduling, or take a CPU with faster cores.",
)
PYTHON = Remedy(
    "Halve the host's time",
    "{between:.0%} of it is between operators. A trace recorded with_stack shows in which Python.",
    "{between:.0%} of it is between operators, in the engine's Python. Turn on asynchronous "
    "scheduling, or take a CPU with faster cores.",
)
OPERATORS = Remedy(
    "Halve the host's time",
    "{inside:.0%} of it is inside operators{named}. Call fewer and larger ones, or take a CPU with "
    "faster cores.",
)
DATA_LOADER = Remedy(
    "Halve the host's time",
    "The DataLoader takes {loading:.0%} of the trace. Raise its num_workers, or preprocess less.",
)
SYNCS = Remedy(
    "Remove the synchronisations",
    "Copy with non_blocking=True, keep values on the GPU, and call .item(), .cpu() or "
    "synchronize() only every few steps.",
    "Overlap scheduling with the GPU: vLLM's --async-scheduling, or SGLang's overlap schedule.",
)
PINNED = Remedy(
    "Copy from pinned memory",
    "Use pin_memory=True with .to(device, non_blocking=True), or make the tensors on the GPU.",
)
COMPILE = Remedy(
    "Fuse the element-wise kernels",
    "Use torch.compile on the model, and fused=True in the optimizer.",
    "Let the engine compile the model: vLLM does without --enforce-eager, and SGLang with "
    "--enable-torch-compile.",
)
CHAIN = Remedy(
    "Fuse chain 1",
    "The code is compiled, but this chain is left. Bring it into a compiled region, or write it as "
    "one kernel.",
)
LEVEL_RANKS = Remedy(
    "Bring rank {rank} up to the others' pace",
    "Balance the ranks' tokens, take logging off that rank, and check its clocks and its CPU.",
)
COLLECTIVES = Remedy(
    "Halve the collectives' time",
    "Send 16-bit gradients, accumulate under no_sync(), or use faster links.",
    "Use fewer GPUs in each replica, or faster links.",
)
_HOLDS = "{share:.0%} of the critical path{room}."
KERNEL = Remedy(
    "Make {name} {speed:g} times as fast",
    f"It is {_HOLDS} Try a newer library, a tuned kernel, or another layout of its tensors.",
)
# By the kind of kernel, where one library replaces all of them.
KINDS = {
    "attention": Remedy(
        "Make attention {speed:g} times as fast",
        f"It is {_HOLDS} Try the newest FlashAttention, or cuDNN's through sdpa_kernel.",
        f"It is {_HOLDS} Try another attention backend, or an fp8 KV cache.",
    ),
    "moe": Remedy(
        "Make the experts' kernels {speed:g} times as fast",
        f"They are {_HOLDS} Try grouped GEMMs, or kernels that are tuned for this GPU.",
        f"They are {_HOLDS} Try another MoE backend, or tune its kernels for this GPU.",
    ),
}
# By the type that the products then run in.
PRECISIONS = {
    "tf32": Remedy("Multiply in TF32", 'Call torch.set_float32_matmul_precision("high").'),
    "bf16": Remedy(
        "Compute in bf16",
        "Use torch.autocast or convert the model, and check its quality.",
        "Start it with --dtype bfloat16.",
    ),
    "fp16": Remedy(
        "Compute in fp16",
        "Use torch.autocast, with a GradScaler in training, and check the model's quality.",
        "Start it with --dtype float16.",
    ),
    "fp8": Remedy(
        "Multiply in fp8",
        "Convert the linear layers with torchao or Transformer Engine, and check the quality.",
        "Serve an fp8 checkpoint or add --quantization fp8, and check the model's quality.",
    ),
}
