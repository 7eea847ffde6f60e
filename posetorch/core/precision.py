"""Keeping a caller's autocast and reduced matmul precision out of our geometry and solves."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_lock = threading.Lock()
_users = 0
_lowered: list[tuple[Any, str]] = []


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Inside this, float32 on `device` is computed as float32.

    Torch's precision switches belong to the process, so the first thread to enter
    raises them and the last to leave puts them back.
    """
    global _users
    backends: Any = torch.backends
    switches = [backends.mkldnn.matmul, backends.mkldnn.conv]
    if device.type == "cuda":
        switches += [backends.cuda.matmul, backends.cudnn.conv]
    with _lock:
        _users += 1
        for switch in switches:
            if switch.fp32_precision in ("tf32", "bf16"):
                _lowered.append((switch, switch.fp32_precision))
                switch.fp32_precision = "ieee"
    try:
        with ExitStack() as stack:
            for kind in {"cpu", device.type}:
                if torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            yield
    finally:
        with _lock:
            _users -= 1
            while _lowered and not _users:
                switch, precision = _lowered.pop()
                switch.fp32_precision = precision
