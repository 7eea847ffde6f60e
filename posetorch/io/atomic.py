"""Writing that leaves either the whole result or nothing."""

import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from posetorch.core.errors import InputError

# What an empty folder may still hold: a draft, and what a new file system comes with.
_NOT_CONTENT = re.compile(r"\.[0-9a-f]{12}\.partial.*|lost\+found")


def is_taken(path: Path) -> bool:
    """Whether `path` holds anything: a file, or a folder that is not empty."""
    if path.is_dir():
        return not all(_NOT_CONTENT.fullmatch(entry.name) for entry in path.iterdir())
    return path.exists()


@contextmanager
def _draft(folder: Path, path: str | Path) -> Iterator[Path]:
    """A hidden name in `folder` that stands for `path`, and is gone when the block ends."""
    draft = folder / f".{uuid.uuid4().hex[:12]}.partial{Path(path).suffix}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield draft
    except OSError as error:
        raise InputError(f"{path}: cannot write ({error.strerror or error})") from error
    except InputError as error:
        error.args = (str(error).replace(str(draft), str(path)),)
        raise
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        elif draft.exists():
            draft.unlink()


@contextmanager
def staged(path: str | Path) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to write, and rename it when the block ends."""
    target = Path(path).expanduser().resolve()
    with _draft(target.parent, path) as draft:
        yield draft
        draft.replace(target)


@contextmanager
def staged_folder(path: str | Path) -> Iterator[Path]:
    """Like `staged`, for a folder that must be new or empty.

    One that exists is filled rather than replaced: it may be a mount point, or the
    working directory.
    """
    target = Path(path).expanduser().resolve()

    def refuse_if_taken() -> None:
        if is_taken(target):
            raise InputError(f"{path}: already exists; choose a new or empty folder")

    refuse_if_taken()
    with _draft(target if target.is_dir() else target.parent, path) as draft:
        draft.mkdir()
        yield draft
        refuse_if_taken()
        if target.is_dir():
            for entry in list(draft.iterdir()):
                entry.rename(target / entry.name)
        else:
            draft.replace(target)


def write_text(path: str | Path, text: str) -> None:
    """Write `text` as UTF-8."""
    with staged(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")
