"""Writing that leaves either the whole result or nothing."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from posetorch.core.errors import InputError


def is_taken(path: Path) -> bool:
    """Whether `path` holds anything: a file, or a folder that is not empty."""
    return any(path.iterdir()) if path.is_dir() else path.exists()


@contextmanager
def staged(path: str | Path) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to write, and rename it when the block ends."""
    target = Path(path).expanduser().resolve()
    draft = target.with_name(f".{uuid.uuid4().hex[:12]}.partial{target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(target)
    except OSError as error:
        raise InputError(f"{path}: cannot write ({error.strerror or error})") from error
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        elif draft.exists():
            draft.unlink()


@contextmanager
def staged_folder(path: str | Path) -> Iterator[Path]:
    """Like `staged`, for a folder that must be new or empty."""
    if is_taken(Path(path).expanduser()):
        raise InputError(f"{path}: already exists; choose a new or empty folder")
    with staged(path) as draft:
        draft.mkdir()
        yield draft


def write_text(path: str | Path, text: str) -> None:
    """Write `text` as UTF-8."""
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")
