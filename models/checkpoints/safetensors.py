"""The headers of safetensors files. No weight is read."""

import json
import math
from pathlib import Path

from ..base.errors import InputError
from ..base.units import MIB
from ..files import open_binary, read_json
from .tensors import Tensor

_LONGEST_HEADER_BYTES = 100 * MIB  # the format's own limit
_DTYPES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}


def read_safetensors(path: Path) -> list[Tensor]:
    with open_binary(path) as (file, size_bytes):
        header_bytes = int.from_bytes(start := file.read(8), "little")
        if start == b"version ":
            raise InputError(f"{path}: is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        try:
            if header_bytes > min(_LONGEST_HEADER_BYTES, size_bytes - 8):
                raise ValueError(header_bytes)
            header = json.loads(file.read(header_bytes))
            header.pop("__metadata__", None)
            tensors = [_tensor(name, **entry) for name, entry in header.items()]
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise InputError(
                f"{path}: has no whole safetensors header. Download it again."
            ) from None
    data_bytes = sum(tensor.size_bytes for tensor in tensors)
    if 8 + header_bytes + data_bytes > size_bytes:
        raise InputError(
            f"{path}: is cut short: it has {size_bytes:,} of {8 + header_bytes + data_bytes:,} "
            "bytes. Download it again."
        )
    return tensors


def _tensor(name: str, dtype: str, shape: list[int], data_offsets: list[int]) -> Tensor:
    start, end = data_offsets
    if (
        not all(type(n) is int and 0 <= n < 2**48 for n in (*shape, start, end - start))
        or len(shape) > 16
    ):
        raise ValueError(name)
    if math.prod(shape) > 8 * (end - start):
        raise ValueError(name)
    return Tensor(name, _DTYPES.get(dtype, dtype), math.prod(shape), end - start)


def folder_tensors(folder: Path) -> list[Tensor]:
    """Those of a Transformers checkpoint; none unless all its files are there."""
    names = ["model.safetensors"]
    if (index := folder / "model.safetensors.index.json").is_file():
        weight_map = read_json(index).get("weight_map")
        names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    paths = [folder / Path(name).name for name in names]
    if not all(path.is_file() and not _is_pointer(path) for path in paths):
        return []
    return [tensor for path in paths for tensor in read_safetensors(path)]


def _is_pointer(path: Path) -> bool:
    """A clone without Git LFS has small text files in place of the weights."""
    with open_binary(path) as (file, _):
        return file.read(8) == b"version "
