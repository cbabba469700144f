"""Compares L2 regression, cross-entropy, OR-CNN, CORAL and CORN on ordinal labels."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor, nn

from examples.ordinal.data import load_dataset
from fastloss import CoralLayer, CornLoss, OrdinalLoss, ordinal
from fastloss.cli.errors import InputError
from fastloss.cli.figures import save_figure
from fastloss.cli.trainer.comparison import (
    LossFunction,
    Trainer,
    build_parser,
    format_mean_and_std,
    print_table,
    run_command,
)

MAX_RANKS = 1000


class Method(NamedTuple):
    build_head: Callable[[int], nn.Module]  # takes the number of input features
    loss_fn: LossFunction  # takes the outputs and the target ranks
    predict_ranks: Callable[[Tensor], Tensor]


def build_methods(ranks: Tensor, levels: Tensor, device: torch.device) -> dict[str, Method]:
    """`ranks` are the training targets, and `levels[rank]` is the label value of a rank."""
    num_ranks = len(levels)
    standardized_levels = ((levels - levels[ranks].mean()) / levels[ranks].std()).float()
    regression_targets = standardized_levels.to(device)
    return {
        "L2 regression": Method(
            lambda in_features: nn.Linear(in_features, 1),
            lambda outputs, targets: F.mse_loss(outputs[:, 0], regression_targets[targets]),
            lambda outputs: (outputs - standardized_levels).abs().argmin(1),
        ),
        "cross-entropy": Method(
            lambda in_features: nn.Linear(in_features, num_ranks), F.cross_entropy, lambda outputs: outputs.argmax(1)
        ),
        "OR-CNN": Method(
            lambda in_features: nn.Sequential(
                nn.Linear(in_features, 2 * (num_ranks - 1)), nn.Unflatten(1, (num_ranks - 1, 2))
            ),
            OrdinalLoss(task_weights=ordinal.task_weights(ranks, num_ranks)).to(device),
            OrdinalLoss.predict,
        ),
        "CORAL": Method(lambda in_features: CoralLayer(in_features, num_ranks), OrdinalLoss(), OrdinalLoss.predict),
        "CORN": Method(lambda in_features: nn.Linear(in_features, num_ranks - 1), CornLoss(), CornLoss.predict),
    }


def plot_cumulative_scores(path: Path, errors: dict[str, list[np.ndarray]], level_spacing: float) -> None:
    """Plot each method's cumulative distribution of absolute errors over all runs, up to the 99th percentile."""
    pooled_errors = {name: np.concatenate(runs) for name, runs in errors.items()}
    max_error = max(np.quantile(np.concatenate(list(pooled_errors.values())), 0.99), level_spacing)
    thresholds = np.arange(0, max_error + level_spacing / 2, max(level_spacing, max_error / 200))
    marker_interval = 1 + len(thresholds) // 30
    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    for (name, values), marker in zip(pooled_errors.items(), "os^vD", strict=True):
        percentages = 100 * np.searchsorted(np.sort(values), thresholds + level_spacing * 1e-6) / len(values)
        axes.plot(thresholds, percentages, marker=marker, markersize=4, markevery=marker_interval, lw=1, label=name)
    axes.set(title="Cumulative score", xlabel="error, in the label's units", ylabel="% of test rows within it")
    axes.set_ylim(0, 101)
    axes.xaxis.set_major_locator(MaxNLocator(integer=level_spacing >= 1))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    save_figure(figure, path, dpi=130)


def compare_losses(options: argparse.Namespace) -> None:
    if options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot {options.plot} must end in .png, .svg or .pdf")
    samples = load_dataset(options)
    options.plot.parent.mkdir(parents=True, exist_ok=True)
    labels = torch.from_numpy(samples.labels)
    all_ranks, all_levels = ordinal.to_ranks(labels)
    errors: dict[str, list[np.ndarray]] = defaultdict(list)
    kappas = defaultdict(list)
    for seed in range(options.runs):
        trainer = Trainer(samples, seed, options)
        ranks, levels = ordinal.to_ranks(labels[trainer.train_indices])
        if len(levels) < 2 or len(all_levels) > MAX_RANKS:
            raise InputError(f"the training labels have {len(levels):,} distinct value(s); expected 2 to {MAX_RANKS:,}")
        if seed == 0:
            range_text = f"{len(levels)} ranks from {levels[0]:g} to {levels[-1]:g}"
            print(f"{samples.describe_split()}, {range_text}.", flush=True)
        for name, method in build_methods(ranks, levels, options.device).items():
            outputs = trainer.fit_predict(name, method.build_head, method.loss_fn, ranks)
            predictions = levels[method.predict_ranks(outputs)]
            errors[name].append((predictions - labels[trainer.test_indices]).abs().numpy())
            metrics = ordinal.metrics(torch.searchsorted(all_levels, predictions), all_ranks[trainer.test_indices])
            kappas[name].append(metrics.quadratic_kappa)

    print(f"\nOn the test set; mean and standard deviation of {options.runs} run(s).\n")
    print_table(
        ["loss", "mean absolute error", "quadratic kappa"],
        (
            [name, format_mean_and_std([values.mean() for values in runs], 3), format_mean_and_std(kappas[name], 3)]
            for name, runs in errors.items()
        ),
    )
    plot_cumulative_scores(options.plot, errors, all_levels.diff().min().item())
    print(f"\nThe cumulative scores are in {options.plot}.")


def main(arguments: Sequence[str] | None = None) -> None:
    data_help = "an AFAD, CACD or UTKFace directory, or a table (default: abalone)"
    parser = build_parser("ordinal", __doc__, data_help, default_runs=5, default_epochs=40)
    parser.add_argument("--label", metavar="COLUMN", help="label column (default: age, rings, rank, grade or label)")
    parser.add_argument("--order", nargs="+", metavar="LABEL", help="non-numeric labels, from lowest to highest")
    parser.add_argument("--plot", type=Path, default=Path("runs/cumulative-score.png"), help="default: %(default)s")
    run_command(compare_losses, parser.parse_args(arguments))


if __name__ == "__main__":
    main()
