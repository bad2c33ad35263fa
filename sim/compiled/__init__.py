"""The serving simulator's event loop again, in C, which is some fifty times as fast.

It gives exactly the times, counters and logs of the Python loop, which is the one to read and to
change first. Each file here follows the Python file of its name. `types.h` has all the state,
`memory.c` the containers, and `module.c` the calls from and to Python. `serving/compiled_run.py`
says which designs it covers, and passes them in.

`pip install` builds it where there is a compiler. Without it, every run takes the Python loop.
"""

import warnings
from functools import cache
from importlib import import_module
from types import ModuleType

from .sources import sources_digest


@cache
def load_loop() -> ModuleType | None:
    """The extension, or None if it was not built from the sources as they are now."""
    try:
        loop = import_module("._loop", __name__)
    except ImportError:
        return None
    if sources_digest() == loop.SOURCES_DIGEST:
        return loop
    warnings.warn(
        "The compiled simulator is older than its sources, so the slower one in Python runs "
        "instead. Rebuild it with `pip install --editable .`.",
        stacklevel=2,
    )
    return None
