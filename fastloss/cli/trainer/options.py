"""Command-line options of the recognition trainer."""

import argparse
from dataclasses import asdict
from pathlib import Path

from fastloss.cli.arguments import (
    parse_fraction,
    parse_non_negative_float,
    parse_non_negative_int,
    parse_positive_float,
    parse_positive_int,
    parse_sample_rate,
)
from fastloss.cli.errors import UsageError
from fastloss.cli.readers.options import add_data_arguments
from fastloss.cli.trainer import glyphs, output
from fastloss.cli.trainer.config import HEAD_NAMES, TrainingConfig
from fastloss.cli.trainer.runtime import add_runtime_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("data")
    group.add_argument(
        "data",
        nargs="?",
        type=Path,
        metavar="DATA",
        help="a directory with a subdirectory per class, a list of paths and labels, an .npz file or a RecordIO file",
    )
    group.add_argument(
        "--image-size",
        type=parse_positive_int,
        nargs=2,
        metavar=("H", "W"),
        help="default: the first image's size, at most 112",
    )
    group.add_argument(
        "--flip-labels",
        type=parse_fraction,
        metavar="FRACTION",
        help=f"fraction of labels to replace with a random other class (default: 0; glyphs: {glyphs.FLIP_FRACTION})",
    )
    group.add_argument("--skip-damaged", action="store_true", help="log and skip unreadable training images")

    group = parser.add_argument_group("validation (default: on DATA's queries, or on classes held out of it)")
    group.add_argument("--eval", type=Path, metavar="DATA", help="a dataset of other identities, in any DATA format")
    group.add_argument(
        "--pairs",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="pair lists, IJB's template pairs or insightface .bin files",
    )
    group.add_argument(
        "--pairs-root", type=Path, metavar="DIRECTORY", help="root of a pair list's paths (default: its directory)"
    )
    group.add_argument(
        "--far",
        type=parse_fraction,
        default=1e-3,
        help="false accept rate at which the true accept rate is reported (default: %(default)s)",
    )

    group = parser.add_argument_group("model")
    group.add_argument(
        "--heads", type=str.lower, choices=HEAD_NAMES, nargs="+", help="default: repface; glyphs: arcface repface"
    )
    group.add_argument(
        "--scale",
        type=parse_positive_float,
        help="logit scale of the heads other than repface (default: 64; glyphs: tuned)",
    )
    group.add_argument(
        "--margin", type=parse_non_negative_float, help="margin of the heads other than repface (default: the head's)"
    )
    group.add_argument(
        "--backbone", metavar="NAME", help="small, or a timm model such as resnet50 (default: %(default)s)"
    )
    group.add_argument("--pretrained", action="store_true", help="download the timm model's pretrained weights")
    group.add_argument("--init", type=Path, metavar="FILE", help="initialize from a run's backbone.pt, with a new head")
    group.add_argument(
        "--from",
        dest="source_run",
        type=Path,
        metavar="RUN",
        help="continue training the backbones and heads of RUN on modified DATA",
    )
    group.add_argument("--embedding-size", type=parse_positive_int, metavar="D", help="default: %(default)s")
    group.add_argument(
        "--sample-rate",
        type=parse_sample_rate,
        metavar="FRACTION",
        help="fraction of the classes sampled in each step (default: %(default)s)",
    )

    group = parser.add_argument_group("training")
    group.add_argument("--epochs", type=parse_positive_int, metavar="N", help="default: %(default)s")
    group.add_argument(
        "--batch-size", type=parse_positive_int, metavar="B", help="summed over all ranks (default: %(default)s)"
    )
    group.add_argument("--optimizer", type=str.lower, choices=("sgd", "adamw"), help="default: %(default)s")
    group.add_argument(
        "--lr", type=parse_positive_float, help="peak of the one-cycle schedule (default: 0.1; adamw: 0.001)"
    )
    group.add_argument(
        "--riemannian-lr",
        type=parse_positive_float,
        nargs="?",
        const=0.1,
        metavar="RADIANS",
        help="train a bf16 head with RiemannianRMSprop, in the least memory, at this peak rate (default: %(const)s)",
    )
    group.add_argument("--weight-decay", type=parse_non_negative_float, metavar="W", help="default: 0.0005; adamw: 0.1")
    group.add_argument(
        "--clip", type=parse_positive_float, metavar="NORM", help="maximum gradient norm of the backbone"
    )
    group.add_argument(
        "--shift",
        type=parse_non_negative_int,
        metavar="PIXELS",
        help="maximum random translation (default: %(default)s)",
    )
    group.add_argument(
        "--mirror",
        action="store_true",
        help="flip images horizontally in training and verification; suitable for faces, not for letters",
    )
    group.add_argument("--seed", type=parse_non_negative_int, help="default: %(default)s")

    group = parser.add_argument_group("label audit (default: after training)").add_mutually_exclusive_group()
    group.add_argument(
        "--audit-only", action="store_true", help="audit all of DATA with --pretrained or --init, without training"
    )
    group.add_argument("--no-audit", action="store_true", help="skip the audit, which is one more pass over the images")

    group = parser.add_argument_group("execution")
    group.add_argument("--output", type=Path, metavar="DIRECTORY", help="default: a new directory in runs/")
    group.add_argument(
        "--resume", action="store_true", help="resume the run in --output, if there is one, with any number of ranks"
    )
    add_runtime_arguments(group)
    group.add_argument("--fused-optimizer", action="store_true", help="update the head without storing its gradient")
    add_data_arguments(parser)
    parser.set_defaults(**asdict(TrainingConfig()) | {"lr": None, "weight_decay": None})


def _select_demo_baseline(options: argparse.Namespace) -> tuple[float | None, float | None]:
    """Return the scale and the margin for the glyphs: a resumed run's own, or those tuned for ArcFace."""
    if options.resume and (settings := output.read_settings(options.output)) is not None:
        return settings.get("scale"), settings.get("margin")
    if set(options.heads) - {"repface"} == {"arcface"}:
        return glyphs.TUNED_SCALE, glyphs.TUNED_MARGIN
    return None, None


def resolve_options(options: argparse.Namespace) -> None:
    """Validate `options`, and fill in the defaults that depend on other options."""
    is_demo, use_adamw = options.data is None, options.optimizer == "adamw"
    if options.source_run is not None and (options.init is not None or options.audit_only):
        raise UsageError("--from trains the backbone of that run, so it cannot be combined with --init or --audit-only")
    if options.resume and options.output is None:
        raise UsageError("--resume requires the run directory as --output")
    if options.pretrained and options.backbone == "small":
        raise UsageError("--pretrained requires a timm model as --backbone")
    if options.audit_only and not options.pretrained and options.init is None:
        raise UsageError("--audit-only requires a trained backbone: --backbone NAME --pretrained, or --init FILE")
    if options.audit_only and (options.resume or options.eval or options.pairs or options.heads):
        raise UsageError(
            "--audit-only skips training and verification, "
            "so it cannot be combined with --resume, --heads, --eval or --pairs"
        )
    defaults = {
        "heads": ["arcface", "repface"] if is_demo else ["repface"],
        "flip_labels": glyphs.FLIP_FRACTION if is_demo else 0.0,
        "lr": 1e-3 if use_adamw else TrainingConfig.lr,
        "weight_decay": 0.1 if use_adamw else TrainingConfig.weight_decay,
    }
    for name, value in defaults.items():
        if getattr(options, name) is None:
            setattr(options, name, value)
    if options.heads == ["repface"] and (options.scale is not None or options.margin is not None):
        raise UsageError("--scale and --margin do not apply to repface; select another head with --heads")
    if is_demo and options.scale is None and options.margin is None:
        options.scale, options.margin = _select_demo_baseline(options)
    options.heads = [HEAD_NAMES[name] for name in dict.fromkeys(options.heads)]
