"""Compares the BCE, MOON, focal and LCP losses, each with thresholded, compensated and decoded predictions."""

import argparse
import functools
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from examples.attributes.data import load_dataset
from fastloss import LCPLoss
from fastloss.cli.errors import InputError
from fastloss.cli.trainer.comparison import Trainer, build_parser, format_mean_and_std, print_table, run_command
from fastloss.rules import Metrics, Rules, moon_weights

# Maps each column of the printed table to a field of `Metrics`.
METRIC_COLUMNS = {
    "accuracy": "accuracy",
    "consistent": "consistent_accuracy",
    "incomplete": "incomplete",
    "impossible": "impossible",
    "exactly right": "exact",
}


def build_losses(rules: Rules, targets: Tensor) -> dict[str, LCPLoss]:
    weight, pos_weight = moon_weights(targets)
    return {
        "BCE": LCPLoss(rules, lam=0),
        "MOON": LCPLoss(rules, lam=0, weight=weight, pos_weight=pos_weight),
        "focal": LCPLoss(rules, lam=0, focal_gamma=2),
        "LCP": LCPLoss(rules),
    }


def discover_rules(targets: Tensor, attribute_names: Sequence[str]) -> Rules:
    complete_rows = targets[~targets.isnan().any(1)]
    try:
        return Rules.discover(complete_rows, attribute_names)
    except ValueError as error:
        raise InputError(
            f"cannot discover rules from {len(complete_rows)} complete rows ({error}); pass --rules"
        ) from None


def compare_losses(options: argparse.Namespace) -> None:
    samples, attribute_names, known_rules = load_dataset(options)
    labels = torch.from_numpy(samples.labels).float()
    results: dict[tuple[str, str], list[Metrics]] = defaultdict(list)
    for seed in range(options.runs):
        trainer = Trainer(samples, seed, options)
        targets = labels[trainer.train_indices]
        rules = known_rules or discover_rules(targets, attribute_names)
        if seed == 0:
            print(f"{samples.describe_split()}, {len(attribute_names)} attributes.")
            rules_text = f"{len(rules.rules)} rules." if known_rules else f"Discovered in the training rows: {rules}"
            print(rules_text, flush=True)
        build_head = functools.partial(nn.Linear, out_features=len(attribute_names))
        for loss_name, loss_fn in build_losses(rules, targets).items():
            logits = trainer.fit_predict(loss_name, build_head, loss_fn.to(options.device), targets)
            predictions_by_method = {
                "thresholded": logits > 0,
                "compensated": rules.compensate(logits),
                "decoded": rules.decode(logits),
            }
            for method, predictions in predictions_by_method.items():
                results[loss_name, method].append(rules.metrics(predictions, labels[trainer.test_indices]))

    print(f"\nPercent of the test set; mean and standard deviation of {options.runs} run(s).\n")
    rows = []
    for (loss_name, method), runs in results.items():
        columns = ([100 * getattr(metrics, field) for metrics in runs] for field in METRIC_COLUMNS.values())
        rows.append([loss_name, method, *(format_mean_and_std(percentages, 1) for percentages in columns)])
    print_table(["loss", "prediction", *METRIC_COLUMNS], rows)


def main(arguments: Sequence[str] | None = None) -> None:
    data_help = "a CelebA or FH37K directory, a table of labels, or an .npz file (default: handwritten digits)"
    parser = build_parser("attributes", __doc__, data_help, default_runs=3, default_epochs=15)
    parser.add_argument(
        "--rules", help="fh37k, celeba, discover or a rule file (default: the dataset's rules, else discover)"
    )
    parser.add_argument("--labels", nargs="+", metavar="COLUMN", help="attribute columns of a table, without --rules")
    run_command(compare_losses, parser.parse_args(arguments))


if __name__ == "__main__":
    main()
