"""The command-line options that determine how a dataset is read."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from fastloss.cli.arguments import parse_positive_int
from fastloss.cli.readers.dialect import Dialect, add_dialect_options

_PATH_FIELDS = ("image_directory", "templates", "embeddings")
_LINE_RANGE_FIELDS = ("skip_lines", "keep_lines")


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The values of the options in `add_data_arguments`."""

    dialect: Dialect = field(default_factory=Dialect)
    class_depth: int | None = None
    image_directory: Path | None = None
    image_column: str | None = None
    label_column: str | None = None
    exact_labels: bool = False
    excluded_labels: Sequence[str] = ()
    keep_conflicts: bool = False
    templates: Path | None = None
    embeddings: Path | None = None
    embedding_column: str | None = None
    id_column: str | None = None
    is_primary_file: bool = True  # If false, an excluded label need not occur in the file.

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Self:
        values = {field.name: getattr(arguments, field.name) for field in fields(cls) if field.name in arguments}
        return cls(dialect=Dialect.from_options(arguments), **values)

    def adapt_to_other_file(self, embeddings: Path | None = None) -> Self:
        """Return the options for a second dataset, without those that refer to one specific file."""
        dialect = replace(self.dialect, skip_lines=(), keep_lines=())
        return replace(self, dialect=dialect, embeddings=embeddings, is_primary_file=False)

    def to_dict(self) -> dict[str, Any]:
        """Return the options as JSON-serializable values, with absolute paths."""
        values = asdict(self)
        for name in _LINE_RANGE_FIELDS:
            values["dialect"][name] = [[lines.start, lines.stop] for lines in values["dialect"][name]]
        return values | {name: str(values[name].absolute()) for name in _PATH_FIELDS if values[name] is not None}

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        ranges = {name: tuple(range(*bounds) for bounds in values["dialect"][name]) for name in _LINE_RANGE_FIELDS}
        paths = {name: Path(values[name]) for name in _PATH_FIELDS if values[name] is not None}
        fields: dict[str, Any] = values | paths | {"dialect": Dialect(**values["dialect"] | ranges)}
        return cls(**fields)


def add_data_arguments(parser: argparse.ArgumentParser, *, embeddings: bool = False) -> None:
    """Add the options of `DataOptions`. If `embeddings`, include those for precomputed embeddings."""
    group = parser.add_argument_group("reading DATA")
    if embeddings:
        group.add_argument(
            "--embeddings", type=Path, metavar="FILE", help="an .npy file with one row for each row of the table DATA"
        )
        group.add_argument(
            "--embedding-column", metavar="COLUMN", help="embeddings in an .npz or Parquet file (default: detected)"
        )
        group.add_argument("--id-column", metavar="COLUMN", help="column that names the samples (default: detected)")
    group.add_argument(
        "--class-depth", type=parse_positive_int, metavar="N", help="depth of the class directories below DATA"
    )
    group.add_argument(
        "--images",
        dest="image_directory",
        type=Path,
        metavar="DIRECTORY",
        help="root of a table's image paths (default: the table's directory)",
    )
    group.add_argument("--image-column", metavar="COLUMN", help="column of image paths (default: detected)")
    group.add_argument(
        "--label",
        dest="label_column",
        metavar="COLUMN",
        help="label column, by name or as 'column 2' (default: detected)",
    )
    group.add_argument(
        "--exact-labels", action="store_true", help="treat every distinct string as a class, such as 'a', 'A' and '-1'"
    )
    group.add_argument(
        "--exclude-label",
        dest="excluded_labels",
        action="append",
        default=[],
        metavar="LABEL",
        help="skip the samples with this label, such as the placeholder new_whale; can be repeated",
    )
    group.add_argument(
        "--keep-conflicts", action="store_true", help="accept a table that lists an image under several labels"
    )
    group.add_argument(
        "--templates",
        type=Path,
        metavar="FILE",
        help="the image, template and media IDs for IJB's pairs (default: *_tid_mid.txt next to the pair list)",
    )
    add_dialect_options(parser)
