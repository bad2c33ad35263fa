"""The header of a GGUF file: its metadata and its tensors' sizes. No weight is read."""

import math
import re
import struct
from pathlib import Path
from typing import Any, BinaryIO

from ..base.errors import InputError
from ..files import open_binary
from .tensors import Tensor

# By ggml's type number: its name, and the values and the bytes of one block.
_TENSOR_TYPES = {
    0: ("fp32", 1, 4), 1: ("fp16", 1, 2), 2: ("q4_0", 32, 18), 3: ("q4_1", 32, 20),
    6: ("q5_0", 32, 22), 7: ("q5_1", 32, 24), 8: ("q8_0", 32, 34), 10: ("q2_k", 256, 84),
    11: ("q3_k", 256, 110), 12: ("q4_k", 256, 144), 13: ("q5_k", 256, 176), 14: ("q6_k", 256, 210),
    15: ("q8_k", 256, 292), 16: ("iq2_xxs", 256, 66), 17: ("iq2_xs", 256, 74),
    18: ("iq3_xxs", 256, 98), 19: ("iq1_s", 256, 50), 20: ("iq4_nl", 32, 18),
    21: ("iq3_s", 256, 110), 22: ("iq2_s", 256, 82), 23: ("iq4_xs", 256, 136), 24: ("int8", 1, 1),
    25: ("int16", 1, 2), 26: ("int32", 1, 4), 27: ("int64", 1, 8), 28: ("fp64", 1, 8),
    29: ("iq1_m", 256, 56), 30: ("bf16", 1, 2), 34: ("tq1_0", 256, 54), 35: ("tq2_0", 256, 66),
    39: ("mxfp4", 32, 17), 40: ("nvfp4", 64, 36),
}  # fmt: skip
_SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_KEPT_ITEMS = 4096  # of an array; the vocabulary's are skipped
_MOST_ENTRIES = 10**7
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class _Cursor:
    def __init__(self, file: BinaryIO, size_bytes: int) -> None:
        self._file, self._left_bytes = file, size_bytes

    def _advance(self, size_bytes: int) -> None:
        self._left_bytes -= size_bytes
        if self._left_bytes < 0:
            raise EOFError

    def scalar(self, code: str) -> Any:
        self._advance(size_bytes := struct.calcsize(code))
        return struct.unpack("<" + code, self._file.read(size_bytes))[0]

    def count(self) -> int:
        if (count := int(self.scalar("Q"))) > _MOST_ENTRIES:
            raise ValueError(f"a count of {count:,}")
        return count

    def skip(self, size_bytes: int) -> None:
        self._advance(size_bytes)
        self._file.seek(size_bytes, 1)

    def text(self) -> str:
        length = self.scalar("Q")
        kept = min(length, _KEPT_ITEMS)
        self._advance(kept)
        text = self._file.read(kept).decode(errors="replace")
        if length > kept:
            self.skip(length - kept)
        return text

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.scalar(_SCALARS[kind])
        kind, count = self.scalar("I"), self.count()
        if kind == _STRING:
            for _ in range(count):
                self.skip(self.scalar("Q"))
        elif count <= _KEPT_ITEMS:
            return [self.scalar(_SCALARS[kind]) for _ in range(count)]
        else:
            self.skip(count * struct.calcsize(_SCALARS[kind]))
        return None

    def tensor(self) -> Tensor:
        name, rank = self.text(), self.scalar("I")
        if rank > 4:
            raise ValueError(f"a tensor of {rank} dimensions")
        values = math.prod(self.scalar("Q") for _ in range(rank))
        dtype, block_values, block_bytes = _TENSOR_TYPES[self.scalar("I")]
        self.scalar("Q")  # where its data starts
        return Tensor(name, dtype, values, -(-values // block_values) * block_bytes)


def _read_part(path: Path) -> tuple[dict[str, Any], list[Tensor]]:
    with open_binary(path) as (file, size_bytes):
        cursor = _Cursor(file, size_bytes)
        try:
            if cursor.scalar("4s") != b"GGUF":
                raise InputError(
                    f"{path}: is not a GGUF file. If it is a pointer, run `git lfs pull`."
                )
            if (version := cursor.scalar("I")) not in (2, 3):
                raise ValueError(f"version {version}")
            tensor_count, entry_count = cursor.count(), cursor.count()
            metadata = {cursor.text(): cursor.value(cursor.scalar("I")) for _ in range(entry_count)}
            tensors = [cursor.tensor() for _ in range(tensor_count)]
            cursor.skip(sum(tensor.size_bytes for tensor in tensors))
        except EOFError:
            raise InputError(
                f"{path}: is cut short at {size_bytes:,} bytes. Download it again."
            ) from None
        except InputError:
            raise
        except (KeyError, ValueError) as error:
            found = f"type {error}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{path}: its GGUF header has {found}, which roofcast cannot read. "
                "Download it again, or name the model that it was made from."
            ) from None
    return metadata, tensors


def read_gguf(path: Path) -> tuple[dict[str, Any], list[Tensor]]:
    """Any one part of a split file stands for all of them."""
    paths = [path]
    if split := _PART.fullmatch(path.name):
        stem, parts = split.groups()
        paths = [
            path.with_name(f"{stem}-{n:05}-of-{parts}.gguf") for n in range(1, int(parts) + 1)
        ] or paths
    headers = list(map(_read_part, paths))
    return headers[0][0], [tensor for _, tensors in headers for tensor in tensors]
