"""Progress bars for long work."""

from collections.abc import Callable, Iterable, Iterator


def track[T](batches: Iterable[T], total: int, label: str, size: Callable[[T], int]) -> Iterator[T]:
    """Pass `batches` through, with a bar on a terminal once a second has gone by."""
    if total == 1:
        yield from batches
        return
    from tqdm import tqdm

    with tqdm(total=total, desc=label, unit="image", delay=1, leave=False, disable=None) as bar:
        for batch in batches:
            yield batch
            bar.update(size(batch))
