"""Files in and out, however they were saved.

`reading` turns a file into text, JSON or TOML, and `writing` replaces a file whole or not at all.
Their functions are imported from here. `csv_tables` reads tables and the numbers in them, and
`timestamps` reads a column of dates. docs/files.md says what users may rely on.

Open every user's file through this package, so that its faults become messages, and so that a
sweep notices when it changes.
"""

from .paths import SHIPPED_PREFIX, StrPath, change_stamp, path_text, resolve_path
from .reading import check_format, open_binary, read_json, read_text, read_toml, watching_reads
from .writing import about_to_write, check_not_an_output, check_writable, write_bytes, write_text

__all__ = [
    "SHIPPED_PREFIX",
    "StrPath",
    "about_to_write",
    "change_stamp",
    "check_format",
    "check_not_an_output",
    "check_writable",
    "open_binary",
    "path_text",
    "read_json",
    "read_text",
    "read_toml",
    "resolve_path",
    "watching_reads",
    "write_bytes",
    "write_text",
]
