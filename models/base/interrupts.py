"""Holding Ctrl-C back while child processes are started or stopped."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delay Ctrl-C until the block ends. Processes that are started inside never receive it.

    A terminal signals every process of a command. A child inherits the blocked signal, so it
    prints no traceback even while Python starts, and it is the parent's job to stop it.
    """
    held: list[int] = []
    with ExitStack() as stack:
        stack.callback(lambda: signal.raise_signal(signal.SIGINT) if held else None)
        if threading.current_thread() is threading.main_thread():
            # Another thread may take the signal, and Python then runs the handler in this one.
            handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
            stack.callback(signal.signal, signal.SIGINT, handler)
        if hasattr(signal, "pthread_sigmask"):  # Windows has no masks
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield
