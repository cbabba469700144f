"""Lists the files in a directory tree, and resolves the image names in a list or table to paths."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.readers.images import has_image_suffix

_SYSTEM_FILE_NAMES = frozenset({"__macosx", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"})


def is_visible(name: str) -> bool:
    """Check that `name` is not that of a hidden file or a system file."""
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILE_NAMES


def walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yield the relative path components of each file under `directory`, in sorted order.

    Follows symlinks, and skips hidden and system files.
    """
    resolved_path = directory.resolve()
    if resolved_path in ancestors:
        raise InputError(f"{directory} is a symlink to its ancestor {resolved_path}")
    with wrap_read_errors(directory, "a directory"):
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    for entry in entries:
        if not is_visible(entry.name):
            continue
        if entry.is_dir():
            yield from ((entry.name, *parts) for parts in walk_files(Path(entry), (*ancestors, resolved_path)))
        else:
            yield (entry.name,)


def find_files(root: Path) -> list[Path]:
    """List the files under `root` recursively, except hidden and system files."""
    return [root.joinpath(*parts) for parts in walk_files(root)]


def _normalize_file_name(name: str) -> str:
    """Make `name` comparable across file systems, which differ in case sensitivity and Unicode normalization."""
    return unicodedata.normalize("NFC", name).casefold()


def _index_by_name(paths: Iterable[str]) -> dict[str, list[str]]:
    """Index `paths` by normalized file name. Images are also indexed by stem."""
    index = defaultdict(list)
    for path in paths:
        name = _normalize_file_name(os.path.basename(path))
        index[name].append(path)
        if has_image_suffix(name):
            index[name.rpartition(".")[0]].append(path)
    return dict(index)


class ImageFinder:
    """Resolves image names to paths.

    A name is a path relative to `root`, or the trailing components of exactly one path under `root`. The file name
    suffix is optional. `root_option` is the command-line option that sets `root`, for error messages.
    """

    def __init__(self, root: Path, root_option: str) -> None:
        self.root, self.root_option = root, root_option
        self._directory_indexes: dict[Path, dict[str, list[str]]] = {}

    @cached_property
    def _recursive_index(self) -> dict[str, list[str]]:
        prefix = os.path.join(self.root, "") if self.root.parts else ""
        return _index_by_name(prefix + os.sep.join(parts) for parts in walk_files(self.root))

    def find_matches(self, name: str) -> list[str]:
        relative_path = PurePosixPath(name.replace("\\", "/"))
        path, file_name = self.root / relative_path, _normalize_file_name(relative_path.name)
        if not file_name or os.path.isfile(path):
            return [str(path)] if file_name else []
        if (directory := path.parent) not in self._directory_indexes:
            entries = map(str, directory.iterdir()) if os.path.isdir(directory) else ()
            self._directory_indexes[directory] = _index_by_name(sorted(filter(os.path.isfile, entries)))
        parent_names = list(map(_normalize_file_name, relative_path.parts[:-1]))
        return self._directory_indexes[directory].get(file_name) or [
            candidate
            for candidate in self._recursive_index.get(file_name, ())
            if list(map(_normalize_file_name, candidate.split(os.sep)[-1 - len(parent_names) : -1])) == parent_names
        ]

    def resolve_name(self, name: str) -> str:
        """Return the path that matches `name`. Raises `LookupError` unless there is exactly one."""
        match self.find_matches(name):
            case [path]:
                return path
            case [first, second, *_] if os.path.dirname(first) == os.path.dirname(second):
                raise LookupError(f"both {first} and {second} match; use the full file name")
            case [first, second, *_]:
                reason = f"both {first} and {second} match"
            case _:
                reason = f"there is no image {self.root / name}"
        raise LookupError(f"{reason}; set the image directory with {self.root_option}")
