"""The kernels that `profile` times, as rows of a kernels table, and the calls that run them."""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch.cuda import nccl
from torch.nn import functional

from ..logs.imported import Cells
from .backend import Backend

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_ROUNDS = 80
_LEAST_POOL_VALUES = 2**26  # more than the largest weights of any case
_MESSAGE_SIZES = 19  # from 1 KiB to 256 MiB
# Each of these allocates its output, as it would in a module.
_ELEMENTWISE: dict[str, Callable[..., torch.Tensor]] = {
    "relu": torch.relu,
    "gelu": functional.gelu,
    "softmax": partial(torch.softmax, dim=-1),
    "add": torch.add,
    "mul": torch.mul,
}


def cases(backend: Backend) -> Iterator[Cells]:
    """Yield the rows to time. They are the same on every run, so that a profile can resume.

    Each round has every kind of kernel, so that a short run covers them all.
    """
    on_cpu = backend.kind == "cpu"
    rng = random.Random(0)
    has_bf16 = backend.kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtypes = ["fp32"] if on_cpu else ["bf16" if has_bf16 else "fp16", "fp32"]
    gpus = torch.cuda.device_count() if backend.kind == "cuda" else 1
    most_flops = 6e9 if on_cpu else 5e11
    scale = 1 if on_cpu else 4  # a GPU gets larger shapes

    def size(least: float, most: float, grain: int = 1) -> int:
        """Draw a multiple of `grain`, uniformly in its logarithm."""
        return grain * max(round(math.exp(rng.uniform(math.log(least), math.log(most))) / grain), 1)

    def gemm(dtype: str, m: int, n: int, k: int) -> Cells:
        return {"op": "gemm", "dtype": dtype, "batch": 1, "m": m, "n": n, "k": k, "cold": 1}

    def layer_gemm(dtype: str, rows: int) -> Cells:
        n, k = (size(256, 4096 * scale, 64) for _ in range(2))
        return gemm(dtype, min(rows, int(most_flops / (2 * n * k))), n, k)

    def wide_gemm(dtype: str) -> Cells:
        """Draw a GEMM whose output is far larger than its inputs, as a model's last one is."""
        n = size(4096, 65536, 64)
        k = size(128, 512 * scale, 64)
        return gemm(dtype, size(2**22, 2**25) // n, n, k)

    def convolution() -> Cells:
        side = size(7, 112)
        kernel_size = rng.choice((1, 3))
        stride = rng.choice((1, 1, 1, 2))
        k, n = (size(32, min(2048, 16384 / side), 32) for _ in range(2))
        batch = min(
            size(1, 16 * scale), int(most_flops / (2 * k * n * (side * kernel_size) ** 2)) or 1
        )
        return {
            "op": "conv2d",
            "dtype": "fp32",
            "batch": batch,
            "image_size": side,
            "k": k,
            "n": n,
            "kernel_size": kernel_size,
            "stride": stride,
            "padding": kernel_size // 2,
            "cold": 1,
        }

    def attention(op: str) -> Cells:
        heads = rng.choice((8, 16))
        return {
            "op": op,
            "dtype": dtypes[0],
            "batch": size(1, 4 * scale),
            "seq_len": size(64, 1024 * scale, 16),
            "heads": heads,
            "kv_heads": heads,
            "head_dim": rng.choice((64, 128)),
            "cold": int(op.endswith("decode")),
        }

    elementwise = itertools.cycle(("add", "relu", "mul", "gelu"))
    norms = itertools.cycle(("layernorm", "softmax"))
    for turn in range(_ROUNDS):
        for dtype in dtypes:
            yield layer_gemm(dtype, size(256, 2048 * scale))
            yield layer_gemm(dtype, size(1, 256))
        if turn % 4 == 3:
            yield wide_gemm(dtypes[0])
        # Working sets run from inside the smallest cache to beyond the largest. Steps of 7 visit
        # every size, and spread the first few widely.
        rows = 2 ** (7 * turn % (15 if on_cpu else 17))
        for op in (next(elementwise), next(norms)):
            yield {"op": op, "dtype": "fp32", "m": rows, "n": 1024, "cold": 0}
        yield convolution()
        if gpus > 1 and turn < _MESSAGE_SIZES:
            sizes = {"gpus": gpus, "bytes": 2 ** (10 + 7 * turn % _MESSAGE_SIZES)}
            yield {"op": "all_reduce", "library": "nccl", "dtype": "fp16", **sizes, "cold": 0}
        yield attention("attention_decode" if turn % 3 == 2 else "attention_prefill")


class ColdWeights:
    """Hands out each call's weights in turn from a block that is larger than the cache.

    That is how a layer finds a CPU inside a model: its weights are cold, but its input and its code
    are not.
    """

    OPS = ("gemm", "conv2d")

    def __init__(self, cache_bytes: int) -> None:
        self._block = torch.rand(max(cache_bytes // 2, _LEAST_POOL_VALUES)).sub_(0.5)
        self._end = 0

    def take(self, shape: Sequence[int]) -> torch.Tensor:
        """Return the next part of the block, in this shape."""
        values = math.prod(shape)
        start = self._end if self._end + values <= len(self._block) else 0
        self._end = start + values
        return self._block[start : self._end].view(shape)


def prepared(
    case: Cells, device: torch.device, cold_weights: ColdWeights | None = None
) -> Callable[[], object]:
    """Allocate a row's tensors, and return the call that runs its kernel.

    The data is random, since zeros draw less power and so run at higher clocks.
    """
    op = case["op"]

    def data(*keys: str | int) -> torch.Tensor:
        shape = [case[key] if isinstance(key, str) else key for key in keys]
        return torch.rand(shape, dtype=_TYPES[case["dtype"]], device=device).sub_(0.5)

    def weights(*keys: str) -> Callable[[], torch.Tensor]:
        if cold_weights:
            return partial(cold_weights.take, [case[key] for key in keys])
        return itertools.repeat(data(*keys)).__next__

    if op == "gemm":
        rows = data("m", "k")
        matrix = weights("n", "k")
        return lambda: functional.linear(rows, matrix())
    if op == "conv2d":
        images = data("batch", "k", "image_size", "image_size")
        filters = weights("n", "k", "kernel_size", "kernel_size")
        return lambda: functional.conv2d(images, filters(), None, case["stride"], case["padding"])
    if op == "all_reduce":  # it sums zeros, since other repeated sums would overflow
        zeros = partial(torch.zeros, case["bytes"] // 2, dtype=torch.float16)
        return partial(nccl.all_reduce, [zeros(device=gpu) for gpu in range(case["gpus"])])
    if op == "layernorm":
        return partial(functional.layer_norm, data("m", "n"), [case["n"]])
    if op in _ELEMENTWISE:
        inputs = [data("m", "n") for _ in range(2 if op in ("add", "mul") else 1)]
        return partial(_ELEMENTWISE[op], *inputs)
    is_prefill = op == "attention_prefill"
    query, key, value = (
        data("batch", "heads", length, "head_dim")
        for length in ("seq_len" if is_prefill else 1, "seq_len", "seq_len")
    )
    return partial(functional.scaled_dot_product_attention, query, key, value, is_causal=is_prefill)
