"""The C sources and their digest. `setup.py` runs this file too, so it imports nothing of ours."""

import zlib
from pathlib import Path


def source_files() -> list[Path]:
    """Every file that goes into the extension."""
    return sorted(Path(__file__).parent.glob("*.[ch]"))


def sources_digest() -> str:
    """A number that changes with any edit. The extension remembers the one that it was built of."""
    return str(zlib.crc32(b"".join(path.read_bytes() for path in source_files())))
