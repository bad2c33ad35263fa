"""Reads the headers of safetensors files, which give each tensor's name, type and size.

Where only their index is at hand, it gives the tensors' names and their total size.
"""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..base.dtypes import DTYPES
from ..base.errors import InputError
from ..base.units import MIB
from ..files import open_binary, read_json
from ..llm.architecture import Architecture
from ..llm.blocks import SINGLE_GPU
from ..llm.sizes import fullest_stage
from .config import as_table
from .tensors import Tensor, main_dtype, with_stored_sizes, with_total_size

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"  # of a checkpoint that is split into shards

_SIZE_TOLERANCE = 0.2  # files may keep some tensors in another type than their config says
_MAX_HEADER_BYTES = 100 * MIB  # the format's own limit
_MAX_INDEX_BYTES = 256 * MIB  # it may name half a million tensors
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
            tensors = [header_tensor(name, **entry) for name, entry in header.items()]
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


def header_tensor(name: str, dtype: str, shape: list[int], data_offsets: Sequence[int]) -> Tensor:
    """One entry of a header. Sizes that no real tensor has raise ValueError."""
    start, end = data_offsets
    size_bytes = end - start
    are_sizes = all(type(n) is int and 0 <= n < 2**48 for n in (*shape, start, size_bytes))
    if not are_sizes or len(shape) > 16 or math.prod(shape) > 8 * size_bytes:
        raise ValueError(name)
    return Tensor(name, _DTYPES.get(dtype, dtype), math.prod(shape), size_bytes)


def at_stored_size(
    model: Architecture, folder: Path, fetch_header: Callable[[], list[Tensor]] = list
) -> Architecture:
    """The model at the size of its weights, as far as the folder of its config tells that.

    Headers are preferred to an index. `fetch_header` is asked if the folder has neither.
    """
    index = _read_index(folder)
    files = as_table(index.get("weight_map"))
    tensors = _folder_tensors(folder, index)
    if tensors := tensors or ([] if index else fetch_header()):
        if not model.precision.quantised and (dtype := main_dtype(tensors)) in DTYPES:
            model = replace(model, precision=model.precision.overridden(dtype, None))
        stored = with_stored_sizes(model, tensors)
    else:
        stored = _at_indexed_size(model, files, as_table(index.get("metadata")).get("total_size"))
    implied_bytes, stored_bytes = _weights_bytes(model), _weights_bytes(stored)
    if abs(stored_bytes / implied_bytes - 1) < _SIZE_TOLERANCE:
        return stored
    caveat = (
        f"The weights of {model.name} take {stored_bytes:,.0f} bytes, but its config.json "
        f"describes {implied_bytes:,.0f}. The files' size is used; check that they belong together."
    )
    return replace(stored, caveats=(*model.caveats, caveat))


def _at_indexed_size(model: Architecture, names: Collection[str], total: object) -> Architecture:
    """An index's total may count wider values than are loaded: those of 32-bit files, or those
    that a checkpoint had before it was quantised. The config's size then stands."""
    if not names or not isinstance(total, int | float) or not 0 < total < 2**53:
        return model
    stored = with_total_size(model, names, int(total))
    stored_bytes = _weights_bytes(stored)
    is_larger = stored_bytes > (1 + _SIZE_TOLERANCE) * _weights_bytes(model)
    is_plain = any(math.isclose(stored_bytes / model.parameters, n, rel_tol=0.1) for n in (2, 4))
    return model if is_larger and is_plain else stored


def _weights_bytes(model: Architecture) -> float:
    return fullest_stage(model, SINGLE_GPU, model.precision).weights_bytes


def _read_index(folder: Path) -> dict[str, Any]:
    path = folder / INDEX_FILE
    return read_json(path, _MAX_INDEX_BYTES) if path.is_file() else {}


def _folder_tensors(folder: Path, index: Mapping[str, Any]) -> list[Tensor]:
    """The tensors of a Transformers checkpoint, or none unless all of its files are there."""
    names = set(map(str, as_table(index.get("weight_map")).values())) if index else {SINGLE_FILE}
    paths = [folder / Path(name).name for name in sorted(names)]
    if not all(path.is_file() and not _is_pointer(path) for path in paths):
        return []
    return [tensor for path in paths for tensor in read_safetensors(path)]


def _is_pointer(path: Path) -> bool:
    with open_binary(path) as (file, _):
        return file.read(_LENGTH_BYTES) == _LFS_POINTER
