"""Detects a table's column of image names, and resolves the names to files."""

from collections.abc import Iterable

from fastloss.cli.errors import InputError
from fastloss.cli.readers.column_names import IMAGE_NAMES
from fastloss.cli.readers.file_search import ImageFinder
from fastloss.cli.readers.images import ImageFiles, has_image_suffix
from fastloss.cli.readers.tables import Table

_NUM_DETECTION_ROWS = 5  # number of rows used to detect the image column


def find_columns_with_image_suffix(table: Table) -> list[str]:
    """Return the columns with names such as face.jpg, except those of URLs."""
    return [
        name
        for name, cells in table.columns.items()
        if any(has_image_suffix(cell) and "://" not in cell for cell in cells[:_NUM_DETECTION_ROWS])
    ]


def _select_matching_column(table: Table, columns: Iterable[str], finder: ImageFinder) -> str | None:
    """Return the one of `columns` whose cells match files, if any. Columns that match the same files count as one."""
    columns_by_files: dict[tuple[tuple[str, ...], ...], str] = {}
    for column in columns:
        files = tuple(tuple(finder.find_matches(cell)) for cell in table.columns[column][:_NUM_DETECTION_ROWS])
        if any(files):
            columns_by_files.setdefault(files, column)
    matches = list(columns_by_files.values())
    if len(matches) > 1:
        raise InputError(
            f"{table.path}: {matches[0]} and {matches[1]} both contain image names; select one with --image-column"
        )
    return next(iter(matches), None)


def find_image_column(table: Table, finder: ImageFinder, required: bool, column_name: str | None = None) -> str | None:
    """Return the column of image names, or None if there is none and it is not `required`.

    In order of precedence, that is `column_name`, the only column with image suffixes (face.jpg), or the only column
    whose cells match image files without their suffixes. Unless `required`, the last kind must have a name such as
    "image" or "file".
    """
    if column_name is not None:
        return table.require_column(column_name)
    if columns := find_columns_with_image_suffix(table):
        return (len(columns) > 1 and _select_matching_column(table, columns, finder)) or columns[0]
    mostly_unique_columns = (name for name in table.columns if required and 2 * table.count_values(name) > len(table))
    for candidates in (table.match_columns(IMAGE_NAMES), mostly_unique_columns):
        if (column := _select_matching_column(table, candidates, finder)) is not None:
            return column
    if required:
        raise InputError(
            f"no column of {table.path} matches images under {finder.root}; set the image directory with --images"
        )
    return None


def resolve_image_files(
    table: Table, column: str, finder: ImageFinder, row_indices: Iterable[int] | None = None
) -> ImageFiles:
    """Return one image for each row. Only the images of `row_indices`, by default all, must exist."""
    paths = list(table.columns[column])
    for row_index in range(len(paths)) if row_indices is None else row_indices:
        try:
            paths[row_index] = finder.resolve_name(paths[row_index])
        except LookupError as error:
            raise table.make_cell_error(column, row_index, str(error)) from None
    return ImageFiles(paths)
