"""Sizes past which input is refused before any work is done on it."""

from pathlib import Path

from posetorch.core.errors import InputError

PIXELS = 80_000_000
VIEWS = 1_000_000
FACES = 5_000_000
TABLE_BYTES = 2**28
MESH_BYTES = 2**29
MODEL_BYTES = 2**31


def within(count: int, limit: int, unit: str, source: object) -> None:
    """Refuse `source` if it has more than `limit` of `unit`."""
    if count > limit:
        raise InputError(f"{source}: {count:,} {unit} is over the limit of {limit:,}")


def readable(path: str | Path, limit: int | None = None) -> Path:
    """Return `path` if it is a file of at most `limit` bytes."""
    file = Path(path).expanduser()
    if not file.is_file():
        cause = "a folder, not a file" if file.is_dir() else "no such file"
        raise InputError(f"{path}: {cause}")
    if limit is not None:
        within(file.stat().st_size, limit, "bytes", path)
    return file
