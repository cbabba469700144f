"""Plots the training curves."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastloss.cli.figures import save_figure
from fastloss.native.integers import ceil_div

History = list[dict[str, float]]  # the metrics of each epoch
# The legend label and line color of each RepFace sample category, by its key in the history.
CATEGORY_STYLES = {
    "dropped": ("dropped", "tab:gray"),
    "ambiguous": ("ambiguous: label blended", "tab:olive"),
    "noisy": ("noisy: label corrected", "tab:purple"),
}


def _plot_metric(axes: Axes, history: History, key: str, label: str, color: str | None = None) -> None:
    points = [(epoch, 100 * metrics[key]) for epoch, metrics in enumerate(history, 1) if key in metrics]
    axes.plot(*zip(*points, strict=True), marker=".", label=label, color=color)


def plot_curves(path: Path, histories: dict[str, History], titles: dict[str, str], flip_fraction: float) -> None:
    """Draw a subplot for each metric in `titles`, and one for the fraction of samples in each RepFace category."""
    num_subplots = len(titles) + ("RepFace" in histories)
    num_columns = min(num_subplots, 3)
    num_rows = ceil_div(num_subplots, num_columns)
    figure = Figure((4.4 * num_columns, 3.7 * num_rows), layout="constrained")
    subplots = [figure.add_subplot(num_rows, num_columns, index + 1) for index in range(num_subplots)]
    for axes, (key, title) in zip(subplots, titles.items(), strict=False):
        axes.set_title(title, parse_math=False)
        for head_name, history in histories.items():
            _plot_metric(axes, history, key, head_name)
    if "RepFace" in histories:
        subplots[-1].set_title("How RepFace treats the samples")
        for key, (label, color) in CATEGORY_STYLES.items():
            _plot_metric(subplots[-1], histories["RepFace"], key, label, color)
        if flip_fraction:
            subplots[-1].axhline(100 * flip_fraction, color="black", linestyle=":", label="labels flipped")
    for axes in subplots:
        axes.set(xlabel="epoch", ylabel="%", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
        axes.legend(fontsize="small")
    save_figure(figure, path, dpi=110)
