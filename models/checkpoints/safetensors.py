"""Reads the headers of safetensors files, which give each tensor's name, type and size."""

import json
import math
from pathlib import Path

from ..base.errors import InputError
from ..base.units import MIB
from ..files import open_binary, read_json
from .config import as_table
from .tensors import Tensor

_MAX_HEADER_BYTES = 100 * MIB  # the format's own limit
_LENGTH_BYTES = 8  # a file starts with the length of its JSON header
_LFS_POINTER = b"version "  # a clone without Git LFS has text that starts so in place of weights
_DTYPES = {"F32": "fp32", "F16": "fp16", "BF16": "bf16"}


def read_safetensors(path: Path) -> list[Tensor]:
    """The tensors of one file, which must be whole."""
    with open_binary(path) as (file, size_bytes):
        if (start := file.read(_LENGTH_BYTES)) == _LFS_POINTER:
            raise InputError(f"{path}: is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        header_bytes = int.from_bytes(start, "little")
        try:
            if header_bytes > min(_MAX_HEADER_BYTES, size_bytes - _LENGTH_BYTES):
                raise ValueError(header_bytes)
            header = json.loads(file.read(header_bytes))
            header.pop("__metadata__", None)
            tensors = [_tensor(name, **entry) for name, entry in header.items()]
        except (ValueError, TypeError, AttributeError, RecursionError):
            raise InputError(
                f"{path}: has no whole safetensors header. Download it again."
            ) from None
    whole_bytes = _LENGTH_BYTES + header_bytes + sum(tensor.size_bytes for tensor in tensors)
    if whole_bytes > size_bytes:
        raise InputError(
            f"{path}: is cut short: it has {size_bytes:,} of {whole_bytes:,} bytes. "
            "Download it again."
        )
    return tensors


def _tensor(name: str, dtype: str, shape: list[int], data_offsets: list[int]) -> Tensor:
    """One entry of a header. Sizes that no real tensor has raise ValueError."""
    start, end = data_offsets
    size_bytes = end - start
    are_sizes = all(type(n) is int and 0 <= n < 2**48 for n in (*shape, start, size_bytes))
    if not are_sizes or len(shape) > 16 or math.prod(shape) > 8 * size_bytes:
        raise ValueError(name)
    return Tensor(name, _DTYPES.get(dtype, dtype), math.prod(shape), size_bytes)


def folder_tensors(folder: Path) -> list[Tensor]:
    """The tensors of a Transformers checkpoint, or none unless all of its files are there."""
    names = {"model.safetensors"}
    if (index := folder / "model.safetensors.index.json").is_file():
        names = set(map(str, as_table(read_json(index).get("weight_map")).values()))
    paths = [folder / Path(name).name for name in sorted(names)]
    if not all(path.is_file() and not _is_pointer(path) for path in paths):
        return []
    return [tensor for path in paths for tensor in read_safetensors(path)]


def _is_pointer(path: Path) -> bool:
    with open_binary(path) as (file, _):
        return file.read(_LENGTH_BYTES) == _LFS_POINTER
