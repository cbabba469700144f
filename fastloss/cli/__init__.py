"""The `fastloss` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

from fastloss.cli.errors import exit_on_error

COMMANDS = {
    "train": "train an embedding network with a margin softmax or RepFace",
    "evaluate": "compute verification, retrieval and identification metrics for a trained run or for embeddings",
    "audit": "find wrong labels, outliers and duplicate classes, and write a page for reviewing them",
    "apply": "write a corrected table from the decisions on an audit",
    "check": "check and time the kernels on this machine, and print a report for a bug",
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line `argv`, by default `sys.argv[1:]`. Invalid input exits with one line and no traceback."""
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("fastloss", epilog="`fastloss COMMAND --help` lists a command's options.")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    command_parsers = {name: subparsers.add_parser(name, help=summary) for name, summary in COMMANDS.items()}
    name = parser.parse_known_args(argv[:1])[0].command  # Only the selected command's module is imported.
    logging.basicConfig(format="%(message)s", stream=sys.stdout)
    logging.getLogger(__name__).setLevel(logging.INFO)
    with exit_on_error():
        module = importlib.import_module(f"fastloss.cli.{name}")
        command_parsers[name].description = module.__doc__
        module.add_arguments(command_parsers[name])
        module.run(command_parsers[name].parse_args(argv[1:]))
