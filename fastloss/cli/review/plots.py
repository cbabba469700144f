"""Plots image grids of the top suspects and of duplicate classes."""

import contextlib
from pathlib import Path

from matplotlib.figure import Figure

from fastloss.cli.errors import InputError
from fastloss.cli.figures import save_figure
from fastloss.cli.readers.images import ImageSource, Shape
from fastloss.cli.review.findings import Findings, Suspect
from fastloss.native.integers import ceil_div

Thumbnail = tuple[int | None, str, str]  # row index (None for no image), title and title color
GRID_ROWS, GRID_COLUMNS = 6, 4
MAX_GROUPS = GRID_ROWS * GRID_COLUMNS


def _select_class_thumbnail(findings: Findings, name: str | None, caption: str, color: str) -> Thumbnail:
    """Select the most typical image of the class `name`. None denotes an outlier."""
    if name is None:
        return None, "like no class:\ndrop", color
    return next(iter(findings.classes[name].typical_rows), None), f"{caption}\n{name[-16:]}", color


def _plot_image_grid(
    path: Path, figure_title: str, groups: list[list[Thumbnail]], images: ImageSource, shape: Shape
) -> None:
    num_rows = ceil_div(len(groups), GRID_COLUMNS)
    figure = Figure((3.2 * GRID_COLUMNS, 1.45 * num_rows + 0.5), layout="constrained")
    figure.suptitle(figure_title)
    subfigures = figure.subfigures(num_rows, GRID_COLUMNS, squeeze=False, wspace=0.1)
    for subfigure, group in zip(subfigures.flat, groups, strict=False):
        for axes, (row_index, title, color) in zip(subfigure.subplots(1, len(group)), group, strict=True):
            axes.set_title(title, fontsize=9, color=color, parse_math=False)
            axes.set_axis_off()
            if row_index is not None:
                with contextlib.suppress(InputError):  # With --skip-damaged, the error has already been logged.
                    axes.imshow(images.load_pixels(row_index, shape).squeeze(), cmap="gray", vmin=0, vmax=255)
    save_figure(figure, path, dpi=110)


def _select_suspect_thumbnails(findings: Findings, suspect: Suspect) -> list[Thumbnail]:
    return [
        (suspect.row_index, f"sample {suspect.row_index}\nscore {suspect.score:.2f}", "black"),
        _select_class_thumbnail(findings, suspect.label, "given", "tab:red"),
        _select_class_thumbnail(findings, suspect.suggested, "suggested", "green"),
    ]


def plot_findings(directory: Path, findings: Findings, shape: Shape) -> None:
    """Write those of suspects.png, outliers.png and duplicates.png that are not empty."""
    images = findings.dataset.images
    assert images is not None
    outliers = [suspect for suspect in findings.suspects if suspect.suggested is None]
    for name, suspects in (("suspects.png", findings.suspects), ("outliers.png", outliers)):
        if groups := [_select_suspect_thumbnails(findings, suspect) for suspect in suspects[:MAX_GROUPS]]:
            title = "The worst suspects, each beside a typical image of its given class and of the suggested one"
            _plot_image_grid(directory / name, title, groups, images, shape)
    if groups := [
        [_select_class_thumbnail(findings, name, f"cosine {cosine:.2f}", "black") for name in (label, twin)]
        for label, twin, _, cosine in findings.duplicates[:MAX_GROUPS]
    ]:
        title = "Pairs of classes that look like one identity, with an image of each"
        _plot_image_grid(directory / "duplicates.png", title, groups, images, shape)
