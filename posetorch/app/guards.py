"""Checks, made before any work, that a command will harm nothing that exists."""

import os
from collections.abc import Iterable
from pathlib import Path

from posetorch.core.errors import InputError
from posetorch.io.atomic import is_taken


def is_sweep(folder: Path) -> bool:
    """Whether Hydra has launched a sweep into `folder`."""
    return (folder / "multirun.yaml").is_file()


def check_writable(option: str, folder: Path) -> None:
    """Raise unless files can be made in `folder`, once it exists."""
    nearest = next(f for f in (folder.absolute(), *folder.absolute().parents) if f.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(f"{option}: {nearest} is not a folder that you can write in")


def check_folder(out: Path, resuming: bool) -> None:
    """Raise unless `out` is new, empty, or a sweep to resume."""
    if is_taken(out) and not (resuming and is_sweep(out)):
        hint = ", or add resume=true" if any(out.glob("*/status.json")) else ""
        raise InputError(f"out: {out} already exists; choose a new folder{hint}")
    check_writable("out", out)


def check_file(out: Path, inputs: Iterable[Path], kind: str, mark: bytes) -> None:
    """Raise unless `out` is new, or a loose earlier result of the same `kind`.

    Such a result has `mark` near its start.
    """
    if out.is_dir():
        raise InputError(f"out: {out} is a folder; expected a file name")
    check_writable("out", out.parent)
    if not out.exists():
        return
    if any(path.exists() and out.samefile(path) for path in inputs):
        raise InputError(f"out: {out} is one of the command's inputs")
    if (out.parent / "metrics.json").exists():
        raise InputError(f"out: {out} belongs to an earlier run; choose another name")
    with out.open("rb") as file:
        start = file.read(2**20)
    if start and mark not in start:
        raise InputError(f"out: {out} exists and is not {kind}; choose another name")
