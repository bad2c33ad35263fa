"""Runs a sweep's points on local processes or on Ray. Both survive the death of a worker."""

import logging
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Generator, Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from multiprocessing import resource_tracker
from typing import Any
from urllib.parse import urlsplit

from ...models.base.errors import InputError
from ...models.base.interrupts import uninterrupted
from .points import Answer, Point, answer

Answers = Generator[tuple[str, Answer], None, None]

_TRIES = 3
_DIED = {"error": f"Its worker died {_TRIES} times. It may need more memory: use fewer workers."}
_IN_FLIGHT = 1000  # Ray is given at most this many tasks at once.
_CONNECT_S = 5


def _end_with(parent: int) -> None:
    """Ends this worker when its parent dies, since it would otherwise wait for ever."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def on_processes(points: Mapping[str, Point], workers: int | None) -> Answers:
    """Yields each point's name and answer as it finishes.

    Each worker is a pool of its own, so that a death is blamed on the right point.
    """
    import loky

    def start() -> Any:
        threads = {"OPENBLAS_NUM_THREADS": "1"}
        return loky.ProcessPoolExecutor(
            1, initializer=_end_with, initargs=(os.getpid(),), env=threads
        )

    workers = workers or loky.cpu_count()
    left = list(points)[::-1]
    deaths = Counter[str]()
    idle: list[Any] = []
    running: dict[Future[Answer], tuple[str, Any]] = {}
    if os.name == "posix":
        resource_tracker.ensure_running()  # Starting it later would unblock Ctrl-C for a worker.
    try:
        while left or running:
            while left and len(running) < workers:
                with uninterrupted():  # A pool starts its process with its first point.
                    name = left.pop()
                    pool = idle.pop() if idle else start()
                    try:
                        running[pool.submit(answer, points[name])] = name, pool
                    except BrokenExecutor:  # Its worker died between two points.
                        left.append(name)
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                name, pool = running[future]
                has_died = isinstance(future.exception(), BrokenExecutor)
                if not has_died:
                    idle.append(pool)
                del running[future]
                deaths[name] += has_died
                if has_died and deaths[name] < _TRIES:
                    left.append(name)
                else:
                    yield name, _DIED if has_died else future.result()
    finally:
        with uninterrupted():
            for pool in [*idle, *(pool for _, pool in running.values())]:
                pool.shutdown(kill_workers=bool(running))


def _check_reachable(address: str) -> None:
    """Fails quickly if nothing listens at the address, where Ray would try for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it has no port")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_S).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"--ray {address}: no cluster answers ({error}). Give HOST:PORT of a running one, or "
            "auto; `ray start --head` starts one."
        ) from None


def on_ray(points: Mapping[str, Point], address: str) -> Answers:
    """Yields each point's name and answer as it finishes on the Ray cluster at `address`."""
    try:
        import ray
        from ray.exceptions import RayError, WorkerCrashedError
    except ImportError:
        raise InputError("--ray needs Ray. Run: pip install 'roofcast[ray]'.") from None
    if is_ours := not ray.is_initialized():
        if address != "auto":
            _check_reachable(address)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError) as error:
            raise InputError(f"--ray {address}: {error}") from None
    task = ray.remote(max_retries=_TRIES - 1)(answer)
    left = list(points)[::-1]
    running: dict[Any, str] = {}
    try:
        while left or running:
            while left and len(running) < _IN_FLIGHT:
                name = left.pop()
                running[task.remote(points[name])] = name
            (done,), _ = ray.wait(list(running))
            try:
                found = ray.get(done)
            except WorkerCrashedError:
                found = _DIED
            except RayError as error:
                cause = str(error).strip().splitlines()[-1]
                found = {"error": f"Ray could not run it, and each node needs roofcast: {cause}"}
            yield running.pop(done), found
    finally:
        if is_ours:
            ray.shutdown()
