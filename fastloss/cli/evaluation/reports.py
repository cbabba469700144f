"""Formats evaluations as text, and writes them as metrics.json and one plot for each protocol."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastloss.cli.evaluation.protocols import Evaluation
from fastloss.cli.figures import save_figure
from fastloss.files import write_atomic


class PlotStyle(NamedTuple):
    file_name: str
    x_label: str
    y_label: str
    x_scale: str


PLOT_STYLES = {
    "verification": PlotStyle("roc.png", "false accept rate", "true accept rate, %", "log"),
    "retrieval": PlotStyle("cmc.png", "rank", "queries with a match up to this rank, %", "linear"),
    "identification": PlotStyle(
        "identification.png", "false positive identification rate", "true positive identification rate, %", "log"
    ),
}
METRICS_FILE_NAME = "metrics.json"
FILE_NAMES = (METRICS_FILE_NAME, *(style.file_name for style in PLOT_STYLES.values()))


def format_evaluation(evaluation: Evaluation) -> str:
    lines = [f"  {title:22} {value}" for title, value in evaluation.rows.items()]
    return "\n".join([f"\n{evaluation.protocol.capitalize()}, {evaluation.name}: {evaluation.summary}", *lines])


def _plot_curves(path: Path, style: PlotStyle, evaluations: Sequence[Evaluation]) -> None:
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": style.x_label, "ylabel": style.y_label, "xscale": style.x_scale})
    lines = []
    for x, y in (evaluation.curve for evaluation in evaluations):
        lines += axes.plot(x[x > 0], 100 * y[x > 0], drawstyle="steps-post")
    if style.x_scale == "linear":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    for text in axes.legend(lines, [evaluation.name for evaluation in evaluations], loc="lower right").get_texts():
        text.set_parse_math(False)
    save_figure(figure, path, dpi=110)


def write_reports(directory: Path, evaluations: Sequence[Evaluation]) -> list[str]:
    """Return the names of the written files."""
    results, file_names = {}, [METRICS_FILE_NAME]
    for protocol, style in PLOT_STYLES.items():
        if selected := [evaluation for evaluation in evaluations if evaluation.protocol == protocol]:
            results[protocol] = {evaluation.name: evaluation.values for evaluation in selected}
            _plot_curves(directory / style.file_name, style, selected)
            file_names.append(style.file_name)
    # An infinite threshold, which accepts every pair, becomes null, because JSON has no infinity.
    results = json.loads(json.dumps(results), parse_constant=lambda _: None)
    write_atomic(directory / METRICS_FILE_NAME, json.dumps(results, indent=2).encode())
    return file_names
