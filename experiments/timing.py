"""One row of the benchmark: a call's time, its peak memory and how right it was."""

import contextlib
import statistics
import threading
import time

import psutil
import torch


def _peak(call, of_children):
    """The result of `call`, and the most GiB that this process, or its children, held."""
    us, done, held = psutil.Process(), threading.Event(), []

    def watch():
        while not held or not done.wait(0.005):
            with contextlib.suppress(psutil.Error):  # A child that has just ended.
                watched = us.children(recursive=True) if of_children else [us]
                held.append(sum(process.memory_info().rss for process in watched))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = call()
    finally:
        done.set()
        watcher.join()
    return result, max(held) / 2**30


def measure(call, runs=5, of_children=False):
    """The seconds of each run after a warm-up; and the warm-up's result and peak GiB."""
    result, peak = _peak(call, of_children)
    seconds = []
    for _ in range(runs):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        started = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return seconds, result, peak


def report(name, seconds, peak, per=1, note="", ours=None):
    """Print a row and return its milliseconds; a peer's row gives its ratio to `ours`."""
    times = [1000 * each / per for each in seconds]
    median = statistics.median(times)
    spread = f"({min(times):.4g}-{max(times):.4g})"
    ratio = "" if ours is None else f"{median / ours:.2f} x ours; "
    print(f"{name:56} {median:9.4g} ms {spread:21} {peak:4.1f} GiB  {ratio}{note}", flush=True)
    return median


def timed(name, call, per=1, judge=None, runs=5, ours=None, of_children=False):
    """Measure `call` on `per` images and report it, with what `judge` says of its result."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    seconds, result, peak = measure(call, runs, of_children)
    note = "" if judge is None else judge(result)
    if torch.cuda.is_initialized():
        note += f" [GPU {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB]"
    return report(name, seconds, peak, per, note, ours)
