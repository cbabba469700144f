"""Writes report.html: the sources in page/, the findings as JSON, and the thumbnails, all in one file."""

import base64
import functools
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from string import Template
from typing import Any

from PIL import Image
from tqdm import tqdm

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.readers.images import EncodedImageSource, ImageSource, decode_image
from fastloss.cli.review.findings import Findings
from fastloss.files import write_atomic

MAX_SUSPECTS = 10_000
MAX_DUPLICATES = 2_000
MAX_CLASSES = 50_000
MIN_ILLUSTRATED_CLASSES = 1_000  # classes outside the suspects and the pairs get typical samples up to this total
MAX_COLUMNS, MAX_CELL_LENGTH = 20, 200
THUMBNAIL_SIZE = 128  # in pixels, on the longer side
THUMBNAILS_PER_SCRIPT = 200
SCRIPT_NAMES = ("elements.js", "decisions.js", "views.js", "relabel.js", "main.js")  # in dependency order


def _serialize_json(value: object) -> str:
    """Serialize `value` for a script element. Without "<", no string can close the element or open a comment."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _encode_thumbnail(images: ImageSource, row_index: int) -> str | None:
    """Return the image as a base64 JPEG, or None if it is unreadable."""
    try:
        with wrap_read_errors(images.get_name(row_index), "an image"):
            if isinstance(images, EncodedImageSource):  # `load_pixels` would change the aspect ratio.
                image = decode_image(images.read_bytes(row_index))
            else:
                pixels = images.load_pixels(row_index, images.get_default_shape())
                image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
            image = image.convert("RGB")
    except InputError:
        return None
    image.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    image.save(stream := io.BytesIO(), "JPEG", quality=85, optimize=True)
    return base64.b64encode(stream.getvalue()).decode()


def _generate_thumbnail_scripts(images: ImageSource, row_indices: Sequence[int]) -> Iterator[str]:
    progress_bar = tqdm(desc="thumbnails", total=len(row_indices), leave=False, disable=None)
    with ThreadPoolExecutor() as executor, progress_bar:
        for batch in itertools.batched(row_indices, THUMBNAILS_PER_SCRIPT):
            thumbnails = executor.map(functools.partial(_encode_thumbnail, images), batch)
            yield f"<script>addThumbnails({_serialize_json(list(zip(batch, thumbnails, strict=True)))})</script>"
            progress_bar.update(len(batch))


def _select_columns(findings: Findings) -> dict[str, Sequence[str]]:
    """Return the table's columns other than the label, which the page shows if there are no images."""
    source = findings.dataset.source
    if source is None or findings.dataset.images is not None:
        return {}
    names = [name for name in source.table.columns if name != source.label_column]
    return {name: source.table.columns[name] for name in names[:MAX_COLUMNS]}


def _truncate_cell(cell: str) -> str:
    return cell if len(cell) <= MAX_CELL_LENGTH else f"{cell[:MAX_CELL_LENGTH]}\N{HORIZONTAL ELLIPSIS}"


def _build_page_data(findings: Findings, audit_id: str, dataset_name: str) -> dict[str, Any]:
    """Return the `audit` object of the scripts. Its "samples" are in the order in which the reviewer needs them."""
    suspects, duplicates, classes = (
        findings.suspects[:MAX_SUSPECTS],
        findings.duplicates[:MAX_DUPLICATES],
        findings.classes,
    )
    row_indices: list[int] = []
    typical_rows: dict[str, list[int]] = {}

    def add_classes(*names: str | None) -> None:
        for name in names:
            if name is not None and name not in typical_rows:
                typical_rows[name] = classes[name].typical_rows
                row_indices.extend(typical_rows[name])

    for suspect in suspects:
        row_indices.append(suspect.row_index)
        add_classes(suspect.label, suspect.suggested)
    for pair in duplicates:
        add_classes(pair.label, pair.twin)
    other_names = sorted((name for name in classes if name not in typical_rows), key=lambda name: -classes[name].size)
    class_names = [*typical_rows, *other_names][:MAX_CLASSES]
    add_classes(*class_names[:MIN_ILLUSTRATED_CLASSES])
    columns = _select_columns(findings)
    return {
        "id": audit_id,
        "name": dataset_name,
        "hasImages": findings.dataset.images is not None,
        "hasIntegerLabels": findings.dataset.class_names.dtype.kind in "iu",
        "summary": {
            "sampleCount": len(findings.dataset),
            "classCount": len(classes),
            "suspectCount": len(findings.suspects),
            "outlierCount": sum(suspect.suggested is None for suspect in findings.suspects),
            "pairCount": len(findings.duplicates),
            "noiseRate": findings.noise_rate,
            "warning": findings.warning,
        },
        "suspects": [
            {"index": row_index, "label": label, "suggested": suggested, "score": score, "probability": probability}
            for row_index, label, suggested, score, probability in suspects
        ],
        "duplicates": [{"index": index, **pair._asdict()} for index, pair in enumerate(duplicates)],
        "classes": [
            {
                "name": name,
                "size": classes[name].size,
                "suspectCount": classes[name].suspect_count,
                "suggestedCount": classes[name].suggested_count,
                "duplicateCount": classes[name].duplicate_count,
                "typical": typical_rows.get(name, []),
            }
            for name in class_names
        ],
        "columns": list(columns),
        "samples": {
            row_index: {
                "name": findings.get_sample_name(row_index),
                "cells": [_truncate_cell(cells[row_index]) for cells in columns.values()],
            }
            for row_index in row_indices
        },
    }


def _read_page_source(name: str) -> str:
    return resources.files("fastloss.cli.review").joinpath("page", name).read_text(encoding="utf-8")


def write_html_report(path: Path, findings: Findings, audit_id: str, dataset_name: str) -> None:
    data, images = _build_page_data(findings, audit_id, dataset_name), findings.dataset.images
    html = Template(_read_page_source("report.html")).substitute(
        style=_read_page_source("report.css"),
        script="\n".join(map(_read_page_source, SCRIPT_NAMES)),
        data=_serialize_json(data),
        thumbnails="" if images is None else "\n".join(_generate_thumbnail_scripts(images, list(data["samples"]))),
    )
    write_atomic(path, html.encode())
