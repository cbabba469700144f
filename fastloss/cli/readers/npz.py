"""Opens a NumPy .npz file."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np

from fastloss.cli.errors import wrap_read_errors


class NpzArchive:
    """An open .npz file whose arrays are indexed by lowercase name."""

    def __init__(self, path: Path, file: np.lib.npyio.NpzFile) -> None:
        self.path, self.file = path, file
        self.zip_file = cast(zipfile.ZipFile, file.zip)
        self.stored_names = {name.lower(): name for name in file.files}

    def __contains__(self, name: str) -> bool:
        return name in self.stored_names

    def get_qualified_name(self, name: str) -> str:
        return f"{self.path}:{self.stored_names[name]}"

    def read_header(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        """Return the shape and dtype of an array without loading it."""
        with self.zip_file.open(f"{self.stored_names[name]}.npy") as stream:
            is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
            shape, _, dtype = read(stream)
        return shape, dtype

    def __getitem__(self, name: str) -> np.ndarray:
        with wrap_read_errors(self.get_qualified_name(name), "an array of numbers or strings"):
            if self.read_header(name)[1].hasobject:
                raise ValueError("Object arrays are pickled; save text with .astype(str)")
            array = self.file[self.stored_names[name]]
            return np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array


@contextmanager
def open_npz(path: Path) -> Iterator[NpzArchive]:
    with wrap_read_errors(path, "an .npz file"), path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
        yield NpzArchive(path, file)
