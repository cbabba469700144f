"""The heads' CPU library, which has the kernels of csrc/softmax and csrc/per_sample."""

from fastloss.native.build import get_softmax_target
from fastloss.native.library import LibraryLoader

LOADER = LibraryLoader(get_softmax_target())
try_load_library, load_softmax_library = LOADER.try_load, LOADER.load


def get_softmax_build_error() -> str | None:
    return library if isinstance(library := try_load_library(), str) else None
