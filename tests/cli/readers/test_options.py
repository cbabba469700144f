"""Tests of the command-line options for reading datasets."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from fastloss.cli.readers.options import DataOptions, add_data_arguments


def test_data_options_round_trip_through_json():
    parser = argparse.ArgumentParser()
    add_data_arguments(parser, embeddings=True)
    arguments = "--embeddings e.npy --label who --exclude-label a --exclude-label=-1 --skip-lines 2-4 --separator tab"
    options = DataOptions.from_arguments(parser.parse_args(arguments.split()))
    assert (options.label_column, options.excluded_labels) == ("who", ["a", "-1"])
    restored = DataOptions.from_dict(json.loads(json.dumps(options.to_dict())))
    dialect = replace(options.dialect, skip_lines=(range(2, 5),))
    assert restored == replace(options, embeddings=Path.cwd() / "e.npy", dialect=dialect)
