"""Reads verification pairs from a text file in one of three formats.

ann/1.jpg bob/4.jpg 0       two images and a label on each line, in any order
Ann_Lee 1 Bob_Ray 4         LFW's pairs.txt
Ann_Lee_0001.jpg 0          CALFW and CPLFW: two lines per pair, with the number 0 for an impostor pair
"""

import csv
import logging
import math
import re
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.readers.cells import normalize_cell
from fastloss.cli.readers.datasets import NUM_FOLDS, PairDataset, compute_fold_order
from fastloss.cli.readers.file_search import ImageFinder
from fastloss.cli.readers.images import IMAGE_SUFFIXES, ImageFiles, has_image_suffix
from fastloss.cli.readers.pair_labels import PAIR_LABELS, split_pair_labels
from fastloss.cli.readers.tables import Table

SEPARATORS = "\t,;| "
_IMAGE_NAME_PATTERN = re.compile(rf"\S({'|'.join(map(re.escape, IMAGE_SUFFIXES))})\b", re.IGNORECASE)
_LABELED_LINE_PATTERN = re.compile(
    rf"[^{SEPARATORS}]+[{SEPARATORS}]+.*\w.*[{SEPARATORS}](-?1|0|true|false)", re.IGNORECASE
)
_EXPECTED_FORMAT = "expected two images and 1 (same identity) or 0 (different), or a line in LFW or CALFW format"
logger = logging.getLogger(__name__)


class _Row(NamedTuple):
    line_number: int
    image_names: tuple[str, ...]  # two, or one in the format with two lines per pair
    other_fields: list[str]  # one of these is the label
    is_lfw_format: bool = False


def _parse_lfw_fields(line_number: int, fields: list[str], finder: ImageFinder) -> _Row | None:
    def get_image_name(person: str, number: str) -> str:
        name = f"{person}/{person}_{int(normalize_cell(number)):04d}"
        return f"{name}.jpg" if (finder.root / f"{name}.jpg").is_file() else name

    match fields:
        case [person_a, number_a, number_b]:
            person_b, label = person_a, "1"
        case [person_a, number_a, person_b, number_b]:
            label = "0"
        case _:
            return None
    if not (normalize_cell(number_a).isdecimal() and normalize_cell(number_b).isdecimal()):
        return None
    return _Row(line_number, (get_image_name(person_a, number_a), get_image_name(person_b, number_b)), [label], True)


def _parse_line(line_number: int, text: str, finder: ImageFinder) -> _Row | None:
    """Parse one line, trying each separator. If it has no image suffix, image names are detected by file lookup."""
    has_suffix, lfw_row, single_image_row = _IMAGE_NAME_PATTERN.search(text), None, None
    for separator in SEPARATORS:
        line = " ".join(text.split()) if separator == " " else text
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        if len(fields := list(filter(None, map(str.strip, cells)))) < 2:
            continue
        if has_suffix:
            image_mask = [has_image_suffix(field) for field in fields]
        else:
            lfw_row = lfw_row or _parse_lfw_fields(line_number, fields, finder)
            if lfw_row and finder.find_matches(lfw_row.image_names[0]):
                return lfw_row
            # In "1 17 1", the last field is the label even if the file 1.jpg exists.
            label_index = len(fields) - 1 if len(fields) <= 3 and normalize_cell(fields[-1]) in PAIR_LABELS else None
            image_mask = [
                index != label_index and bool(finder.find_matches(field)) for index, field in enumerate(fields)
            ]
        image_names = tuple(field for field, is_image in zip(fields, image_mask, strict=True) if is_image)
        other_fields = [field for field, is_image in zip(fields, image_mask, strict=True) if not is_image]
        if len(image_names) == 2 and other_fields:
            return _Row(line_number, image_names, other_fields)
        if (
            image_mask == [True, False]
            and normalize_cell(other_fields[0]).isdecimal()
            and len(_IMAGE_NAME_PATTERN.findall(text)) < 2
        ):
            single_image_row = single_image_row or _Row(line_number, image_names, [normalize_cell(other_fields[0])])
    return single_image_row or lfw_row


def _merge_line_pairs(path: Path, single_image_rows: list[_Row]) -> list[_Row]:
    """Merge each two consecutive rows into a pair. CALFW labels a genuine pair with its fold number."""
    if len(single_image_rows) % 2:
        raise InputError(
            f"{path}, line {single_image_rows[-1].line_number}: this image is unpaired; each pair takes two lines"
        )
    rows = []
    for first, second in zip(single_image_rows[::2], single_image_rows[1::2], strict=True):
        if first.other_fields != second.other_fields or int(first.other_fields[0]) > NUM_FOLDS:
            raise InputError(
                f"{path}, line {second.line_number}: the two lines of a pair must end in the same number from 0 to "
                f"{NUM_FOLDS}, got {first.other_fields[0]} and {second.other_fields[0]}; "
                "pass a list of class labels to --eval instead"
            )
        label = "1" if int(first.other_fields[0]) else "0"
        rows.append(_Row(first.line_number, first.image_names + second.image_names, [label]))
    return rows


def _could_be_title(text: str, finder: ImageFinder) -> bool:
    if _IMAGE_NAME_PATTERN.search(text) or _LABELED_LINE_PATTERN.fullmatch(text):
        return False
    words = [word for word in re.findall(f'[^{SEPARATORS}"]+', text) if not word.isdecimal()]
    return not any(has_image_suffix(path) for word in words for path in finder.find_matches(word))


def _read_rows(path: Path, finder: ImageFinder) -> list[_Row]:
    rows: list[_Row] = []
    titles: list[str] = []
    num_nonempty_lines = 0
    with wrap_read_errors(path, "a pair list in UTF-8"):
        for line_number, text in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
            text = text.strip()
            if not text.strip(SEPARATORS + '"'):
                continue
            num_nonempty_lines += 1
            if text in titles or re.match(r"#(?!\w\S*[./\\]\w)", text):  # A file name can also start with #.
                continue
            row = _parse_line(line_number, text, finder)
            if row and len(row.image_names) == len((rows[0] if rows else row).image_names):
                rows.append(row)
            elif rows or not _could_be_title(text, finder):
                has_suffix = _IMAGE_NAME_PATTERN.search(text)
                hint = "" if has_suffix else f"; image names are resolved in {finder.root} (--pairs-root)"
                raise InputError(f"{path}, line {line_number}: {text[:200]!r}; {_EXPECTED_FORMAT}{hint}")
            else:
                titles.append(text)
    if num_nonempty_lines > len(rows) > 0:
        logger.info("%s: skipped %d line(s) of titles and comments", path, num_nonempty_lines - len(rows))
    if not rows:
        raise InputError(f"{path} contains no pairs of the images in {finder.root} (--pairs-root); {_EXPECTED_FORMAT}")
    if len(rows[0].image_names) == 1:
        return _merge_line_pairs(path, rows)
    # LFW's first line has the number of folds, if there are several, and the number of genuine pairs per fold. Each
    # fold has the same number of impostor pairs.
    if rows[0].is_lfw_format and titles and re.fullmatch(r"\d+(\W+\d+)?\W*", titles[-1]):
        expected_count = 2 * math.prod(map(int, re.findall(r"\d+", titles[-1])))
        if expected_count != len(rows):
            raise InputError(
                f"{path} contains {len(rows)} pairs, but its line {titles[-1]!r} declares {expected_count}"
            )
    return rows


def _read_pair_labels(path: Path, rows: list[_Row]) -> np.ndarray:
    fields = zip_longest(*(row.other_fields for row in rows), fillvalue="")
    columns: dict[str, Sequence[str]] = {f"extra field {number}": cells for number, cells in enumerate(fields, 1)}
    return split_pair_labels(Table(path, [row.line_number for row in rows], columns))[1]


def read_pair_list(path: Path, root: Path | None = None) -> PairDataset:
    """Read a pair list. Titles, a header, empty lines, comments and extra columns are skipped."""
    finder = ImageFinder(root or path.parent, "--pairs-root")
    rows = _read_rows(path, finder)
    is_genuine = _read_pair_labels(path, rows)
    index_by_name: dict[str, int] = {}
    image_paths: list[str] = []
    for row in rows:
        for name in row.image_names:
            if name not in index_by_name:
                index_by_name[name] = len(image_paths)
                try:
                    image_paths.append(finder.resolve_name(name))
                except LookupError as error:
                    raise InputError(f"{path}, line {row.line_number}: {error}") from None
    image_indices = np.array([[index_by_name[name] for name in row.image_names] for row in rows])
    order = compute_fold_order(is_genuine)
    return PairDataset(str(path), ImageFiles(image_paths), image_indices[order], is_genuine[order])
