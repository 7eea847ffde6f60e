"""Keeping torch's threads from spinning on cores that another process needs.

On Linux, torch's OpenMP threads wait for one another by spinning for milliseconds. That is
fastest on free cores. On shared ones a thread spins while the one it waits for is off its core,
and everything takes ten times as long. The variables that shorten the spin are read when torch
is loaded, which may be before us, and would slow a process that is alone.

GNU OpenMP also stops spinning while it has more threads than there are cores. So for as long as
the process is often preempted, we keep spare teams of its threads asleep. Results do not change.
"""

import math
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import torch

_USERS_CHOICE = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT")
_PERIOD = 0.1  # Seconds between looks.
_CROWDED = 60  # Preemptions in a second of work. A thread that shares its core has hundreds.
_PATIENCE = 10  # Looks in a row that must agree before the teams, or the watch, are given up.
_lock = threading.Lock()
_watcher: threading.Thread | None = None


def share_cores() -> None:
    """Watch for other work on our cores, until the process has been idle for a second."""
    global _watcher
    if torch.compiler.is_compiling() or sys.platform != "linux":
        return
    with _lock:
        if _watcher is not None and _watcher.is_alive():
            return
        threads, cores = torch.get_num_threads(), len(os.sched_getaffinity(0))
        if max(2, cores / 2) <= threads <= cores and not any(map(os.getenv, _USERS_CHOICE)):
            teams = math.ceil((cores + 1 - threads) / (threads - 1))
            _watcher = threading.Thread(target=_watch, args=[teams], name="posetorch-cores")
            _watcher.start()


def _usage() -> tuple[float, int]:
    """The seconds that the process has worked, and how often it has been preempted."""
    import resource

    return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw


def _watch(teams: int) -> None:
    main, before = threading.main_thread(), _usage()
    calm, idle = _PATIENCE, 0
    with ExitStack() as spares:
        while idle < _PATIENCE:
            main.join(_PERIOD)  # A sleep that does not hold up the program's end.
            if not main.is_alive():
                return
            now = _usage()
            worked, preempted, before = now[0] - before[0], now[1] - before[1], now
            idle = idle + 1 if worked < _PERIOD / 10 else 0
            if idle or preempted < _CROWDED * max(worked, _PERIOD):
                calm += 1
                if calm == _PATIENCE:
                    spares.close()
                continue
            for _ in range(teams * (calm >= _PATIENCE)):
                # A thread gets its own team from its first parallel operation, until it ends.
                spare = spares.enter_context(ThreadPoolExecutor(1, "posetorch-spare"))
                with suppress(RuntimeError):  # The program is ending.
                    spare.submit(torch.ones, 2**17)
            calm = 0
