"""Reads the header of a GGUF file: its metadata, and its tensors' names and sizes."""

import math
import os
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..base.errors import InputError
from ..base.shipped import shipped_toml
from ..files import open_binary
from .tensors import Tensor

_STRING = 8
_ARRAY = 9
_KEPT_ITEMS = 4096  # longer strings are cut, and longer arrays such as the vocabulary are skipped
_MAX_COUNT = 10**7  # of entries, tensors or items; a larger count means a damaged file
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
TABLES = shipped_toml("gguf.toml")  # the numbers and names that llama.cpp writes


class _Cursor(NamedTuple):
    """Reads the header's little-endian fields in turn. Past the end it raises `struct.error`."""

    file: BinaryIO
    size_bytes: int

    def scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self.file.read(struct.calcsize(code)))[0]

    def length(self) -> int:
        if (length := int(self.scalar("Q"))) > _MAX_COUNT:
            raise ValueError(f"a count of {length:,}")
        return length

    def skip(self, size_bytes: int) -> None:
        if (
            size_bytes > self.size_bytes
            or self.file.seek(size_bytes, os.SEEK_CUR) > self.size_bytes
        ):
            raise struct.error

    def text(self) -> str:
        size_bytes = self.scalar("Q")
        kept = self.file.read(min(size_bytes, _KEPT_ITEMS))
        self.skip(size_bytes - len(kept))
        return kept.decode(errors="replace")

    def value(self) -> Any:
        """A metadata value, or None for an array that is skipped."""
        formats = TABLES["scalar_formats"]
        kind = self.scalar("I")
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.scalar(formats[str(kind)])
        kind = self.scalar("I")
        items = self.length()
        if kind == _STRING:
            for _ in range(items):
                self.skip(self.scalar("Q"))
        elif items <= _KEPT_ITEMS:
            return [self.scalar(formats[str(kind)]) for _ in range(items)]
        else:
            self.skip(items * struct.calcsize(formats[str(kind)]))
        return None

    def tensor(self) -> Tensor:
        name = self.text()
        if (dimensions := self.scalar("I")) > 4:
            raise ValueError(f"a tensor of {dimensions} dimensions")
        values = math.prod(self.scalar("Q") for _ in range(dimensions))
        dtype, block_values, block_bytes = TABLES["tensor_types"][str(self.scalar("I"))]
        self.scalar("Q")  # the offset of its data
        return Tensor(name, dtype, values, -(-values // block_values) * block_bytes)


def file_parts(path: Path) -> list[Path]:
    """The parts of a split file, from the first, which is the one that a server must be given."""
    if not (split := _SPLIT_NAME.fullmatch(path.name)):
        return [path]
    stem, parts = split.groups()
    names = (f"{stem}-{n + 1:05}-of-{parts}.gguf" for n in range(int(parts)))
    return list(map(path.with_name, names)) or [path]


def read_gguf(path: Path) -> tuple[dict[str, Any], list[Tensor]]:
    """The metadata and the tensors of a file. Any part of a split file stands for all of them."""
    headers = list(map(_read_part, file_parts(path)))
    return headers[0][0], [tensor for _, tensors in headers for tensor in tensors]


def _read_part(path: Path) -> tuple[dict[str, Any], list[Tensor]]:
    with open_binary(path) as (file, size_bytes):
        cursor = _Cursor(file, size_bytes)
        if not b"GGUF".startswith(file.read(4)):
            raise InputError(f"{path}: is not a GGUF file. If it is a pointer, run `git lfs pull`.")
        try:
            if (version := cursor.scalar("I")) not in (2, 3):
                raise ValueError(f"version {version}")
            tensor_count = cursor.length()
            metadata = {cursor.text(): cursor.value() for _ in range(cursor.length())}
            tensors = [cursor.tensor() for _ in range(tensor_count)]
            cursor.skip(sum(tensor.size_bytes for tensor in tensors))
        except struct.error:
            raise InputError(
                f"{path}: is cut short at {size_bytes:,} bytes. Download it again."
            ) from None
        except (KeyError, ValueError) as error:
            found = f"type {error.args[0]}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{path}: its GGUF header has {found}, which roofcast cannot read. "
                "Download it again, or name the model that it was made from."
            ) from None
    return metadata, tensors
