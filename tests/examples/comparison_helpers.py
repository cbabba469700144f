"""Helpers for testing the attribute and ordinal trainers."""

from PIL import Image


def write_gray_image(path, intensity):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (12, 16), (intensity,) * 3).save(path)


def parse_results_table(output, num_key_columns):
    """Map the first `num_key_columns` cells of each printed row to the means in its other cells."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("|")]
    return {
        " ".join(row[:num_key_columns]): [float(cell.split()[0]) for cell in row[num_key_columns:]] for row in rows[2:]
    }
