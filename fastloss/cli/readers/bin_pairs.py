"""Reads insightface verification sets such as lfw.bin: a pickled list of encoded images, and a list of booleans.

A pickle can call arbitrary functions, so the unpickler here imports nothing. The few globals that these files use
resolve to stubs that only store bytes, and any other global is an error.
"""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fastloss.cli.errors import wrap_read_errors
from fastloss.cli.readers.datasets import PairDataset
from fastloss.cli.readers.images import EncodedImageSource


class _DtypeStub:
    """Replaces `numpy.dtype` during unpickling."""

    def __init__(self, type_code: str | bytes, *_: object) -> None:
        self.type_code = type_code.decode() if isinstance(type_code, bytes) else type_code
        if self.type_code not in ("b1", "u1", "i1", "i2", "i4", "i8", "f4", "f8"):
            raise ValueError(f"it contains an array of unsupported dtype {self.type_code!r}")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.type_code = (">" if state[1] in (">", b">") else "<") + self.type_code


class _ArrayStub:
    """Replaces a NumPy array or scalar during unpickling. `values` is the flattened data."""

    def __init__(self, data: bytes = b"", dtype: _DtypeStub | None = None) -> None:
        self.values = np.frombuffer(data, dtype.type_code if dtype else "u1")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *_, dtype, _, data = state
        self.values = np.frombuffer(data, dtype.type_code)


_STUBS: dict[tuple[str, str], Callable[..., object]] = {
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),  # how Python 3 pickles bytes with protocol 2
    ("builtins", "bytearray"): lambda data: bytes(memoryview(data)),
    ("numpy", "dtype"): _DtypeStub,
    ("numpy", "ndarray"): _ArrayStub,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: _ArrayStub(),
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: _ArrayStub(data, dtype),
    ("numpy.core.numeric", "_frombuffer"): lambda data, dtype, *_: _ArrayStub(data, dtype),
}


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., object]:
        stub = _STUBS.get((module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins"), name))
        if stub is None:
            raise ValueError(f"it references {module}.{name}, which is not allowed in a verification set")
        return lambda *args: stub(*args)  # Return a new wrapper, so that the pickle cannot modify the stub.


class InMemoryImages(EncodedImageSource):
    def __init__(self, path: Path, encoded_images: list[bytes]) -> None:
        self.path, self.encoded_images = path, encoded_images

    def __len__(self) -> int:
        return len(self.encoded_images)

    def get_name(self, index: int) -> str:
        return f"{self.path}:{index}"

    def read_bytes(self, index: int) -> bytes:
        return self.encoded_images[index]


def _unwrap_array(value: Any) -> Any:
    return value.values if isinstance(value, _ArrayStub) else value


def read_bin_pairs(path: Path) -> PairDataset:
    """Read a .bin file, in which pair i consists of images 2i and 2i + 1."""
    with wrap_read_errors(path, "an insightface verification set"), path.open("rb") as file:
        if (prefix := file.peek()[:24]) and not prefix.startswith((b"\x80", b"(", b"]")):
            raise ValueError(
                f"it starts with {prefix!r}, so it is not a pickle; is it an archive or a failed download?"
            )
        match _RestrictedUnpickler(file, encoding="bytes").load():
            case [[*images], [*_] | _ArrayStub() as flags]:
                encoded_images = [memoryview(_unwrap_array(image)).tobytes() for image in images]
                labels = np.array([_unwrap_array(flag) for flag in _unwrap_array(flags)]).reshape(-1)
            case _:
                raise ValueError("expected a list of images and a list of booleans")
        if len(encoded_images) != 2 * len(labels):
            raise ValueError(f"it has {len(encoded_images)} images for {len(labels)} pairs")
        if not np.isin(labels, (0, 1)).all():
            raise ValueError("its pair labels have values other than true and false")
    image_indices = np.arange(len(encoded_images)).reshape(-1, 2)
    return PairDataset(str(path), InMemoryImages(path, encoded_images), image_indices, labels == 1)
