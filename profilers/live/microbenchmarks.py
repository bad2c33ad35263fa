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
_LEAST_DEALT_VALUES = 2**26  # more than the largest weights of any case
_MESSAGE_SIZES = 19  # from 1 KiB to 256 MiB
# Each allocates its output, as in a module.
_MAPS: dict[str, Callable[..., torch.Tensor]] = {
    "relu": torch.relu,
    "gelu": functional.gelu,
    "softmax": partial(torch.softmax, dim=-1),
    "add": torch.add,
    "mul": torch.mul,
}


def cases(backend: Backend) -> Iterator[Cells]:
    """Always the same, and each round has every kind, so that a short run covers them all."""
    on_cpu, rng = backend.kind == "cpu", random.Random(0)
    has_bf16 = backend.kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtypes = ["fp32"] if on_cpu else ["bf16" if has_bf16 else "fp16", "fp32"]
    gpus = torch.cuda.device_count() if backend.kind == "cuda" else 1
    most_flops, scale = (6e9, 1) if on_cpu else (5e11, 4)

    def size(least: float, most: float, grain: int = 1) -> int:
        return grain * max(round(math.exp(rng.uniform(math.log(least), math.log(most))) / grain), 1)

    def product(dtype: str, rows: int) -> Cells:
        n, k = (size(256, 4096 * scale, 64) for _ in range(2))
        m = min(rows, int(most_flops / (2 * n * k)))
        return {"op": "gemm", "dtype": dtype, "batch": 1, "m": m, "n": n, "k": k, "cold": 1}

    def wide_product(dtype: str) -> Cells:
        """Its output is far larger than its factors, as in a model's last layer."""
        n, k, outputs = size(4096, 65536, 64), size(128, 512 * scale, 64), size(2**22, 2**25)
        m = outputs // n
        return {"op": "gemm", "dtype": dtype, "batch": 1, "m": m, "n": n, "k": k, "cold": 1}

    def convolution() -> Cells:
        side, kernel_size, stride = size(7, 112), rng.choice((1, 3)), rng.choice((1, 1, 1, 2))
        k, n = (size(32, min(2048, 16384 / side), 32) for _ in range(2))
        batch = min(
            size(1, 16 * scale), int(most_flops / (2 * k * n * (side * kernel_size) ** 2)) or 1
        )
        sizes = {"batch": batch, "image_size": side, "k": k, "n": n, "kernel_size": kernel_size}
        return {
            "op": "conv2d",
            "dtype": "fp32",
            **sizes,
            "stride": stride,
            "padding": kernel_size // 2,
            "cold": 1,
        }

    def attention(op: str) -> Cells:
        heads = rng.choice((8, 16))
        sizes = {"batch": size(1, 4 * scale), "seq_len": size(64, 1024 * scale, 16), "heads": heads}
        return {
            "op": op,
            "dtype": dtypes[0],
            **sizes,
            "kv_heads": heads,
            "head_dim": rng.choice((64, 128)),
            "cold": int(op.endswith("decode")),
        }

    maps, norms = (
        itertools.cycle(("add", "relu", "mul", "gelu")),
        itertools.cycle(("layernorm", "softmax")),
    )
    for turn in range(_ROUNDS):
        for dtype in dtypes:
            yield product(dtype, size(256, 2048 * scale))
            yield product(dtype, size(1, 256))
        if turn % 4 == 3:
            yield wide_product(dtypes[0])
        # Working sets from inside the smallest cache to beyond the largest.
        rows = 2 ** (7 * turn % (15 + (not on_cpu) * 2))
        for op in (next(maps), next(norms)):
            yield {"op": op, "dtype": "fp32", "m": rows, "n": 1024, "cold": 0}
        yield convolution()
        if gpus > 1 and turn < _MESSAGE_SIZES:
            sizes = {"gpus": gpus, "bytes": 2 ** (10 + 7 * turn % _MESSAGE_SIZES)}
            yield {"op": "all_reduce", "library": "nccl", "dtype": "fp16", **sizes, "cold": 0}
        yield attention("attention_decode" if turn % 3 == 2 else "attention_prefill")


class ColdWeights:
    """Deals out each call's weights in turn from a block that is larger than the cache.

    So a layer finds a CPU inside a model: its weights are cold, but its input and code are not.
    """

    OPS = ("gemm", "conv2d")

    def __init__(self, cache_bytes: int) -> None:
        self._block = torch.rand(max(cache_bytes // 2, _LEAST_DEALT_VALUES)).sub_(0.5)
        self._end = 0

    def take(self, shape: Sequence[int]) -> torch.Tensor:
        values = math.prod(shape)
        start = self._end if self._end + values <= len(self._block) else 0
        self._end = start + values
        return self._block[start : self._end].view(shape)


def prepared(
    case: Cells, device: torch.device, dealer: ColdWeights | None = None
) -> Callable[[], object]:
    """On random data, since zeros draw less power and so run at higher clocks."""
    op = case["op"]

    def data(*keys: str | int) -> torch.Tensor:
        shape = [case[key] if isinstance(key, str) else key for key in keys]
        return torch.rand(shape, dtype=_TYPES[case["dtype"]], device=device).sub_(0.5)

    def weights(*keys: str) -> Callable[[], torch.Tensor]:
        if dealer:
            return partial(dealer.take, [case[key] for key in keys])
        return itertools.repeat(data(*keys)).__next__

    if op == "gemm":
        rows, matrix = data("m", "k"), weights("n", "k")
        return lambda: functional.linear(rows, matrix())
    if op == "conv2d":
        images = data("batch", "k", "image_size", "image_size")
        filters = weights("n", "k", "kernel_size", "kernel_size")
        return lambda: functional.conv2d(images, filters(), None, case["stride"], case["padding"])
    if op == "all_reduce":  # of zeros, since repeated sums would overflow
        zeros = partial(torch.zeros, case["bytes"] // 2, dtype=torch.float16)
        return partial(nccl.all_reduce, [zeros(device=gpu) for gpu in range(case["gpus"])])
    if op == "layernorm":
        return partial(functional.layer_norm, data("m", "n"), [case["n"]])
    if op in _MAPS:
        inputs = [data("m", "n") for _ in range(1 + (op in ("add", "mul")))]
        return partial(_MAPS[op], *inputs)
    is_prefill = op == "attention_prefill"
    query, key, value = (
        data("batch", "heads", length, "head_dim")
        for length in ("seq_len" if is_prefill else 1, "seq_len", "seq_len")
    )
    return partial(functional.scaled_dot_product_attention, query, key, value, is_causal=is_prefill)
