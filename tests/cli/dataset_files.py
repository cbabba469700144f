"""Writes small synthetic datasets in the formats that the recognition trainer reads."""

import io
import struct

import numpy as np
from PIL import Image

MAGIC_BYTES = struct.pack("<I", 0xCED7230A)


def generate_images(num_classes, images_per_class, size=8, seed=0, noise_std=25):
    """Return noisy copies of one random pattern per class, as uint8 [N, size, size, 3], and their labels."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(num_classes), images_per_class)
    patterns = rng.uniform(40, 215, (num_classes, size, size, 3))
    images = patterns[labels] + rng.normal(0, noise_std, (len(labels), size, size, 3))
    return images.clip(0, 255).astype(np.uint8), labels


def encode_png(pixels, **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, "PNG", **options)
    return stream.getvalue()


def write_file(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def write_image_directory(root, images, labels):
    return [
        write_file(root / f"id{label:02}" / f"{index:03}.png", encode_png(images[index]))
        for index, label in enumerate(labels)
    ]


def encode_record(label, image=b""):
    """Encode one RecordIO record. If `label` is a list, it is stored as extra labels after the header."""
    extra_labels = label if isinstance(label, list) else []
    header_label = 0 if extra_labels else label
    payload = struct.pack(f"<IfQQ{len(extra_labels)}f", len(extra_labels), header_label, 0, 0, *extra_labels) + image
    magic_offsets = [offset for offset in range(0, len(payload) - 3, 4) if payload[offset : offset + 4] == MAGIC_BYTES]
    bounds = zip([-4, *magic_offsets], [*magic_offsets, len(payload)], strict=True)
    parts = [payload[start + 4 : stop] for start, stop in bounds]
    continuation_flags = [1, *[2] * (len(magic_offsets) - 1), 3] if magic_offsets else [0]
    return b"".join(
        MAGIC_BYTES + struct.pack("<I", flag << 29 | len(part)) + part + bytes(-len(part) % 4)
        for flag, part in zip(continuation_flags, parts, strict=True)
    )


def write_recordio(directory, records):
    """Write train.rec and train.idx. `records` maps keys to encoded records, in file order."""
    offsets = np.cumsum([0, *map(len, records.values())])
    index_text = "".join(f"{key}\t{offsets[index]}\n" for index, key in enumerate(records))
    write_file(directory / "train.idx", index_text.encode())
    return write_file(directory / "train.rec", b"".join(records.values()))


def write_insightface_dataset(directory, images, labels):
    """Write the images with keys from 1, then record 0 with the image count, then one record per identity."""
    num_images, num_classes = len(images), int(labels.max()) + 1
    records = {index + 1: encode_record([label, 1], encode_png(images[index])) for index, label in enumerate(labels)}
    records[0] = encode_record([num_images + 1, num_images + 1 + num_classes])
    for label in range(num_classes):
        keys = np.flatnonzero(labels == label) + 1
        records[num_images + 1 + label] = encode_record([keys[0], keys[-1] + 1])
    return write_recordio(directory, records)
