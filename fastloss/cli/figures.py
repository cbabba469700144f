"""Saves matplotlib figures."""

import io
import warnings
from pathlib import Path

from matplotlib.figure import Figure

from fastloss.files import write_atomic


def save_figure(figure: Figure, path: Path, dpi: int) -> None:
    """Write `figure` atomically, in the format given by the suffix of `path`."""
    stream = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # Class names can have characters that the font lacks.
        figure.savefig(stream, format=path.suffix[1:].lower(), dpi=dpi)
    write_atomic(path, stream.getvalue())
