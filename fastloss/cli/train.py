"""Trains an embedding network with a margin softmax or RepFace. Without DATA, it trains ArcFace and RepFace on
synthetic glyphs with label noise. Under torchrun, the classes are sharded across the ranks."""

import argparse
import logging
import sys

from fastloss.checkpoint import CheckpointError
from fastloss.cli.errors import InputError
from fastloss.cli.trainer.experiment import Experiment
from fastloss.cli.trainer.options import add_arguments, resolve_options
from fastloss.cli.trainer.runtime import Runtime, init_distributed

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    resolve_options(args)
    runtime = Runtime.from_arguments(args, fused_optimizer=args.fused_optimizer, skip_damaged=args.skip_damaged)
    try:
        with init_distributed(runtime.device):
            if runtime.rank > 0:
                logging.getLogger("fastloss.cli").setLevel(logging.ERROR)
            Experiment(args, runtime).run()
    except CheckpointError as error:
        raise InputError(str(error)) from error
    except KeyboardInterrupt:
        sys.exit(
            "Interrupted. To resume from the last complete epoch, pass --resume and the run directory as --output."
        )
