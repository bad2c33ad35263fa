"""The entry point of the `roofcast` command.

It imports next to nothing until Ctrl-C is handled, so that an interrupt is quiet at any moment.
"""

import atexit
import gc
import os
import signal
import sys

_INTERRUPTED = 130  # the status that shells give a command that SIGINT ended
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Without `arguments` it is the process's own, and takes over Ctrl-C."""
    # The arrays here are small, so BLAS threads would only spin.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if arguments is None:
        # Most objects are those of modules, which the collector would search again and again.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    is_handling = arguments is None and signal.getsignal(signal.SIGINT) != signal.SIG_IGN
    if is_handling:
        signal.signal(signal.SIGINT, _exit_at_once)
    from .app import run

    words = sys.argv[1:] if arguments is None else arguments

    if not is_handling:
        return run(words)
    # From here, Ctrl-C unwinds the stack, so that workers end and unfinished files are removed.
    interrupts: list[int] = []

    def unwind(number: int, _: object) -> None:
        interrupts.append(number)
        raise KeyboardInterrupt

    def report(unraisable: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised in a finaliser, and would carry on."""
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            _exit_at_once()
        sys.__unraisablehook__(unraisable)

    sys.unraisablehook = report
    try:
        signal.signal(signal.SIGINT, unwind)
        run(words)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN if interrupts else _exit_at_once)
        if interrupts:  # a library that was loading may have turned it into another error
            sys.exit(_INTERRUPTED)


def _exit_at_once(*_: object) -> None:
    os._exit(_INTERRUPTED)
