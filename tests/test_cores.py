"""Spare OpenMP teams come and go with other work on the cores, as the system reports it."""

import itertools
import os
import sys
import threading

import pytest
import torch

from posetorch.core import cores

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP")


def spares_at_each_look(monkeypatch, preemptions):
    """The spare teams before each look, for so many `preemptions` in a second of work each."""
    usage = zip(itertools.count(), itertools.accumulate(preemptions, initial=0))
    seen, last = [], (len(preemptions), sum(preemptions))

    def reported():
        if threading.current_thread() is not cores._watcher:  # One that earlier tests started.
            return 0, 0
        seen.append(sum(thread not in earlier for thread in threading.enumerate()) - 1)
        return next(usage, last)

    earlier = threading.enumerate()
    monkeypatch.setattr(cores, "_usage", reported)
    monkeypatch.setattr(cores, "_watcher", None)
    monkeypatch.setattr(cores, "_PERIOD", 0.001)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    cores.share_cores()
    if cores._watcher is not None:
        cores._watcher.join()
    return seen


def test_a_spare_team_is_kept_only_while_the_cores_are_crowded(monkeypatch):
    for name in cores._USERS_CHOICE:
        monkeypatch.delenv(name, raising=False)
    seen = spares_at_each_look(monkeypatch, [5, 5, 300, 300, *[5] * 12])
    assert seen[:17] == [0] * 4 + [1] * 11 + [0] * 2


def test_a_users_own_wait_policy_stands(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert spares_at_each_look(monkeypatch, [300] * 3) == []
