"""The data sets, each with its backbone, augmentation and hyperparameters."""

import contextlib
import io
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastloss.files import write_atomic

SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BUCKET_COUNT, SEQUENCE_LENGTH = 8192, 48  # of the hashed unigrams and bigrams; bucket 0 is padding
TEST_ROW_COUNT = 6000  # of Omniglot and the synthetic identities; verification scores all pairs of test rows

VOICES_FILE, VOICE_SHAPE = "speechocean762.npz", (40, 100)  # mel bands, frames
LFW_FILE, FACE_SHAPE = "lfw.npz", (48, 40)  # height, width
TEST_CLASS_FRACTION, MAX_TEST_ROWS_PER_CLASS = 0.25, 30  # of the voices and the faces
CROP_FRAME_COUNT = 40
MAX_SHIFT = 2  # in pixels
MINORITY_FRACTION = 0.15  # of the training rows of the minority-mode task


class DataFormatError(ValueError):
    """A data file does not have the format that docs/benchmarks.md specifies."""


@contextlib.contextmanager
def exit_on_data_error() -> Iterator[None]:
    """Convert a missing or malformed data file into a command-line error message."""
    try:
        yield
    except (FileNotFoundError, DataFormatError) as error:
        reason = f"{error.filename} is missing" if isinstance(error, FileNotFoundError) else str(error)
        raise SystemExit(f"error: {reason}; docs/benchmarks.md describes how to create the data files") from error


@dataclass(frozen=True)
class Task:
    """A data set on the CPU and its training recipe. `augment` must accept a batch on any device."""

    inputs: Tensor
    labels: Tensor
    test_inputs: Tensor
    test_labels: Tensor
    outlier_inputs: Tensor  # belong to no class
    build_layers: Callable[[], list[nn.Module]]  # the backbone without its final batch norm
    augment: Callable[[Tensor], Tensor] = lambda inputs: inputs
    far: float | None = None  # if set, the test classes are held out and the score is TAR at this FAR, not accuracy
    use_sgd: bool = False  # otherwise AdamW
    epochs: int = 10
    batch_size: int = 128
    embedding_size: int = 128


def _read_clinc(data_directory: Path) -> tuple[list[list[str]], list[Tensor]]:
    """Return CLINC150's training, test and out-of-scope texts, and the labels of the first two splits."""
    data = json.loads((data_directory / "clinc150.json").read_text(encoding="utf-8"))
    class_indices = {name: index for index, name in enumerate(sorted({name for _, name in data["train"]}))}
    splits = [data["train"], data["test"], data["oos_train"] + data["oos_val"] + data["oos_test"]]
    labels = [torch.tensor([class_indices[name] for _, name in split]) for split in splits[:2]]
    return [[text for text, _ in split] for split in splits], labels


def _hash_ngrams(text: str) -> list[int]:
    words = re.findall(r"\w+", text.lower())
    ngrams = words + [" ".join(pair) for pair in itertools.pairwise(words)]
    buckets = [1 + zlib.crc32(ngram.encode()) % (BUCKET_COUNT - 1) for ngram in ngrams]
    return (buckets + [0] * SEQUENCE_LENGTH)[:SEQUENCE_LENGTH]


def load_clinc(data_directory: Path, cache_directory: Path) -> Task:
    def build_layers() -> list[nn.Module]:
        embedding_bag = nn.EmbeddingBag(BUCKET_COUNT, 64, padding_idx=0)
        nn.init.normal_(embedding_bag.weight, std=0.1)
        return [embedding_bag, nn.Dropout(0.2), nn.Linear(64, 128)]

    def drop_tokens(tokens: Tensor) -> Tensor:
        return tokens * (torch.rand(tokens.shape, device=tokens.device) > 0.15)

    texts, (labels, test_labels) = _read_clinc(data_directory)
    inputs, test_inputs, outlier_inputs = (torch.tensor([_hash_ngrams(text) for text in split]) for split in texts)
    return Task(inputs, labels, test_inputs, test_labels, outlier_inputs, build_layers, drop_tokens)


def load_minilm(data_directory: Path, cache_directory: Path) -> Task:
    texts, (labels, test_labels) = _read_clinc(data_directory)
    if not (path := cache_directory / "minilm.pt").exists():
        from sentence_transformers import SentenceTransformer  # slow to import, and needed only on a cache miss

        model = SentenceTransformer(SENTENCE_MODEL, device="cpu")
        torch.save([torch.from_numpy(model.encode(split, batch_size=128)) for split in texts], stream := io.BytesIO())
        write_atomic(path, stream.getvalue())
    inputs, test_inputs, outlier_inputs = torch.load(path)
    return Task(
        inputs, labels, test_inputs, test_labels, outlier_inputs, lambda: [nn.Dropout(0.1), nn.Linear(384, 128)]
    )


def _build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, pool: bool = False
) -> list[nn.Module]:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return [convolution, *[nn.MaxPool2d(2)] * pool, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]


def load_omniglot(data_directory: Path, cache_directory: Path, deep: bool = False) -> Task:
    def build_layers() -> list[nn.Module]:
        layers = _build_conv_block(1, 16, kernel_size=3 if deep else 5, stride=1 if deep else 2, pool=True)
        layers += _build_conv_block(16, 32, pool=True) + _build_conv_block(32, 64, pool=deep)
        if deep:
            layers += _build_conv_block(64, 64)
        return [*layers, nn.Flatten(), nn.Linear(576, 128)]

    def roll_images(images: Tensor) -> Tensor:
        return images.roll(torch.randint(-MAX_SHIFT, MAX_SHIFT + 1, (2,)).tolist(), (2, 3))

    with np.load(data_directory / "omniglot28.npz") as archive:
        inputs, eval_inputs = (torch.from_numpy(archive[name])[:, None] / 255 for name in ("x_train", "x_eval"))
        labels, eval_labels = (torch.from_numpy(archive[name]).long() for name in ("y_train", "y_eval"))
    splits = inputs, labels, eval_inputs[:TEST_ROW_COUNT], eval_labels[:TEST_ROW_COUNT], eval_inputs[TEST_ROW_COUNT:]
    return Task(*splits, build_layers, roll_images, far=1e-3, use_sgd=True, epochs=20)


def _read_archive(path: Path, input_name: str, sample_shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return the array `input_name` as float32 [N, *sample_shape], and `labels` as contiguous class indices [N]."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            inputs, labels = archive[input_name], archive["labels"]
    except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise DataFormatError(f"{path} must be an .npz file with the arrays {input_name} and labels") from error
    if labels.ndim != 1 or inputs.shape != (len(labels), *sample_shape):
        raise DataFormatError(
            f"{path} must have {input_name} of shape [N, {sample_shape[0]}, {sample_shape[1]}] and labels of shape "
            f"[N], got {list(inputs.shape)} and {list(labels.shape)}"
        )
    return torch.from_numpy(inputs.astype(np.float32)), torch.from_numpy(np.unique(labels, return_inverse=True)[1])


def compute_rank_in_class(labels: Tensor) -> Tensor:
    """Return, for each row, the number of earlier rows with the same label."""
    sorted_labels, order = labels.sort(stable=True)
    return (torch.arange(len(labels)) - torch.searchsorted(sorted_labels, sorted_labels))[order.argsort()]


def split_by_class(inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the training inputs and labels, then the test inputs and labels. The split has a fixed seed.

    Each class with at least 2 rows is held out with probability `TEST_CLASS_FRACTION`, and subsampled to
    `MAX_TEST_ROWS_PER_CLASS` so that large classes do not dominate the genuine pairs. Training labels are renumbered.
    """
    generator, class_sizes = torch.Generator().manual_seed(0), labels.bincount()
    is_test_class = (torch.rand(len(class_sizes), generator=generator) < TEST_CLASS_FRACTION) & (class_sizes >= 2)
    if min(test_class_count := int(is_test_class.sum()), len(class_sizes) - test_class_count) < 2:
        raise DataFormatError(
            f"the training and test splits need at least 2 classes each, got {test_class_count} test classes "
            f"of {len(class_sizes)}"
        )
    is_test, order = is_test_class[labels], torch.randperm(len(labels), generator=generator)
    test_rows = order[is_test[order] & (compute_rank_in_class(labels[order]) < MAX_TEST_ROWS_PER_CLASS)]
    return inputs[~is_test], labels[~is_test].unique(return_inverse=True)[1], inputs[test_rows], labels[test_rows]


class StatisticsPooling(nn.Module):
    """Concatenate each channel's mean and standard deviation over time: [B, C, T] to [B, 2 C]."""

    def forward(self, features: Tensor) -> Tensor:
        mean = features.mean(2)
        variance = (features - mean[:, :, None]).square().mean(2)
        return torch.cat([mean, variance.clamp_min(1e-5).sqrt()], 1)


def crop_frames(features: Tensor) -> Tensor:
    """Return a random window of `CROP_FRAME_COUNT` frames from each sample of `features` [B, bands, T]."""
    batch_size, band_count, frame_count = features.shape
    starts = torch.randint(frame_count - CROP_FRAME_COUNT + 1, (batch_size, 1, 1), device=features.device)
    frame_indices = starts + torch.arange(CROP_FRAME_COUNT, device=features.device)
    return features.gather(2, frame_indices.expand(-1, band_count, -1))


def load_voices(data_directory: Path, cache_directory: Path) -> Task:
    """Load speechocean762's log-mel features, with a time-delay network. Outliers have a reversed frequency axis."""

    def build_layers() -> list[nn.Module]:
        layers: list[nn.Module] = []
        for in_channels, out_channels, kernel_size, stride in (
            (VOICE_SHAPE[0], 32, 3, 2),
            (32, 32, 3, 1),
            (32, 64, 1, 1),
        ):
            convolution = nn.Conv1d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
            layers += [convolution, nn.BatchNorm1d(out_channels), nn.ReLU(inplace=True)]
        return [*layers, StatisticsPooling(), nn.Linear(2 * 64, 128, bias=False)]

    features, labels = _read_archive(data_directory / VOICES_FILE, "features", VOICE_SHAPE)
    features -= features.mean((1, 2), keepdim=True)  # removes the recording's gain, since the unit is dB
    splits = split_by_class(features / features.std(), labels)
    return Task(*splits, splits[0].flip(1), build_layers, crop_frames, far=1e-2, use_sgd=True, epochs=15)


def shift_and_mirror(images: Tensor) -> Tensor:
    """Shift each of `images` [B, C, H, W] by up to `MAX_SHIFT` pixels with edge padding, and mirror it with p = 0.5."""
    (batch_size, _, height, width), device = images.shape, images.device
    row_shifts, column_shifts = torch.randint(-MAX_SHIFT, MAX_SHIFT + 1, (2, batch_size, 1, 1, 1), device=device)
    rows = (torch.arange(height, device=device)[:, None] + row_shifts).clamp(0, height - 1)
    columns = (torch.arange(width, device=device) + column_shifts).clamp(0, width - 1)
    columns = torch.where(torch.rand(batch_size, 1, 1, 1, device=device) < 0.5, width - 1 - columns, columns)
    return images.gather(2, rows.expand_as(images)).gather(3, columns.expand_as(images))


def load_lfw(data_directory: Path, cache_directory: Path) -> Task:
    """Load LFW's grayscale crops, with a convolutional network. Outliers are vertically flipped faces."""

    def build_layers() -> list[nn.Module]:
        layers = _build_conv_block(1, 8, kernel_size=5, stride=2)
        layers += _build_conv_block(8, 16, stride=2) + _build_conv_block(16, 32, stride=2)
        return [*layers, nn.Flatten(), nn.Linear(32 * (FACE_SHAPE[0] // 8) * (FACE_SHAPE[1] // 8), 128, bias=False)]

    images, labels = _read_archive(data_directory / LFW_FILE, "images", FACE_SHAPE)
    splits = split_by_class(F.layer_norm(images, FACE_SHAPE)[:, None], labels)
    return Task(*splits, splits[0].flip(2), build_layers, shift_and_mirror, far=1e-2, use_sgd=True, epochs=10)


def generate_identities(num_classes: int, batch_size: int) -> Task:
    """Generate samples with 32 dimensions around a class center and 96 nuisance dimensions, under a random rotation.

    Class sizes follow a power law: half of the classes have 3 or 4 rows, and a few have 100.
    """
    generator = torch.Generator().manual_seed(0)
    rotation = torch.linalg.qr(torch.randn(128, 128, generator=generator))[0]

    def sample_inputs(labels: Tensor) -> Tensor:
        centers = torch.randn(int(labels.max()) + 1, 32, generator=generator)[labels]
        noise = torch.randn(len(labels), 128, generator=generator)
        return torch.cat([centers + 0.65 * noise[:, :32], noise[:, 32:]], 1) @ rotation

    def build_layers() -> list[nn.Module]:
        return [nn.Linear(128, 256), nn.PReLU(256), nn.Linear(256, 512)]

    class_sizes = (3 / torch.rand(num_classes, generator=generator) ** 0.7).clamp_max(100).long()
    labels, test_labels = torch.arange(num_classes).repeat_interleave(class_sizes), torch.arange(TEST_ROW_COUNT) // 10
    inputs, test_inputs, outlier_inputs = map(sample_inputs, (labels, test_labels, torch.arange(len(labels))))
    splits = inputs, labels, test_inputs, test_labels, outlier_inputs
    return Task(*splits, build_layers, far=1e-3, use_sgd=True, epochs=5, batch_size=batch_size, embedding_size=512)


def generate_modes() -> Task:
    """Generate 100 classes of two independent clusters each. The test set has only the minority cluster.

    A sample has 24 dimensions around its cluster's center and 24 nuisance dimensions, under a random nonlinear map.
    """
    generator = torch.Generator().manual_seed(0)
    centers, projection = torch.randn(2, 100, 24, generator=generator), torch.randn(48, 64, generator=generator) / 7

    def sample_inputs(means: Tensor) -> Tensor:
        noise = torch.randn(len(means), 48, generator=generator)
        return (torch.cat([means + 0.45 * noise[:, :24], noise[:, 24:]], 1) @ projection).tanh()

    def build_layers() -> list[nn.Module]:
        return [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)]

    labels, test_labels = torch.arange(8000) % 100, torch.arange(TEST_ROW_COUNT) % 100
    is_minority = torch.rand(len(labels), generator=generator) < MINORITY_FRACTION
    means = centers[is_minority.long(), labels], centers[1, test_labels], torch.randn(4000, 24, generator=generator)
    inputs, test_inputs, outlier_inputs = map(sample_inputs, means)
    return Task(inputs, labels, test_inputs, test_labels, outlier_inputs, build_layers, embedding_size=64)


def compute_class_means(inputs: Tensor, labels: Tensor) -> Tensor:
    """Return the L2-normalized class means of the centered inputs, or of the bag-of-words vectors for token inputs."""
    sums = torch.zeros(int(labels.max()) + 1, inputs[0].numel() if inputs.is_floating_point() else BUCKET_COUNT)
    if inputs.is_floating_point():
        sums.index_add_(0, labels, inputs.flatten(1))
    else:
        sums.index_put_((labels[:, None], inputs), (inputs > 0).float(), accumulate=True)
    return F.normalize(sums - labels.bincount()[:, None] * sums.sum(0) / len(labels))


# Each loader takes the data directory and a cache directory.
TASKS: dict[str, Callable[[Path, Path], Task]] = {
    "clinc": load_clinc,
    "minilm": load_minilm,
    "omniglot": load_omniglot,
    "omniglot-deep": lambda data_directory, cache_directory: load_omniglot(data_directory, cache_directory, deep=True),
    "identities-2k": lambda *_: generate_identities(2_000, 128),
    "identities-20k": lambda *_: generate_identities(20_000, 512),
    "minority-mode": lambda *_: generate_modes(),
    "voices": load_voices,
    "lfw": load_lfw,
}
