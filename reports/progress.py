"""A progress bar on stderr, on a terminal only."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..models.base.progress import Progress, no_progress


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """Yield a callback that takes a task's label and the share of it that is done."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield no_progress
        return
    from rich import console, progress

    terminal = console.Console(stderr=True)
    with progress.Progress(console=terminal, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Reading", total=1)
        yield lambda label, share: bar.update(task, description=label, completed=share)
