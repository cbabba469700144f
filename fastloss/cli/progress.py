"""The progress bar of the commands."""

from collections.abc import Iterable

from tqdm import tqdm


def track_progress[T](items: Iterable[T], description: str, count: int, is_visible: bool = True) -> Iterable[T]:
    """Show a progress bar if stderr is a terminal."""
    return tqdm(items, description, count, leave=False, disable=None if is_visible else True)
