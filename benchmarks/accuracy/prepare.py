"""Convert a downloaded copy of speechocean762 or LFW to the .npz file that the accuracy benchmark reads.

    python -m benchmarks.accuracy.prepare voices speechocean762/WAVE data

SOURCE has one subdirectory for each person, with .wav files for `voices` and .jpg files for `lfw`. Labels are indices
into the sorted subdirectory names; the names are not stored.
"""

import argparse
import io
import wave
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.accuracy.tasks import FACE_SHAPE, LFW_FILE, VOICE_SHAPE, VOICES_FILE
from fastloss.files import write_atomic

SAMPLE_RATE, HOP_LENGTH, WINDOW_LENGTH = 16_000, 320, 512
PEAK_DB = 90
LFW_IMAGE_SIZE, FACE_BOX = (250, 250), (67, 58, 183, 197)  # left, top, right, bottom


def _build_mel_filters() -> np.ndarray:
    """Return triangular filters [bands, FFT bins] that are equally spaced on the HTK mel scale."""
    edges = 700 * np.expm1(np.linspace(np.log1p(20 / 700), np.log1p(7600 / 700), VOICE_SHAPE[0] + 2))
    frequencies = np.fft.rfftfreq(WINDOW_LENGTH, 1 / SAMPLE_RATE)
    return np.stack([np.interp(frequencies, edges[band : band + 3], [0, 1, 0]) for band in range(VOICE_SHAPE[0])])


MEL_FILTERS = _build_mel_filters()


def extract_voice_features(path: Path) -> np.ndarray:
    """Return the log-mel spectrogram of the 2 s with the most energy, as uint8 dB with a maximum of `PEAK_DB`."""
    with wave.open(str(path)) as file:
        audio_format = file.getframerate(), file.getnchannels(), 8 * file.getsampwidth()
        if audio_format != (SAMPLE_RATE, 1, 16):
            raise ValueError(f"expected (sample rate, channels, bits) = {(SAMPLE_RATE, 1, 16)}, got {audio_format}")
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float64)
    frame_count = VOICE_SHAPE[1]
    samples = np.resize(samples, max(len(samples), WINDOW_LENGTH + (frame_count - 1) * HOP_LENGTH))  # repeats if short
    frames = np.lib.stride_tricks.sliding_window_view(samples, WINDOW_LENGTH)[::HOP_LENGTH]
    power = MEL_FILTERS @ np.abs(np.fft.rfft(frames * np.hanning(WINDOW_LENGTH))).T ** 2
    start = np.convolve(power.sum(0), np.ones(frame_count), "valid").argmax()
    decibels = 10 * np.log10(power[:, start : start + frame_count] + 1e-10)
    return (decibels - decibels.max() + PEAK_DB).clip(0).round().astype(np.uint8)


def crop_face(path: Path) -> np.ndarray:
    """Return `FACE_BOX` of an aligned LFW image as uint8 grayscale, resized to `FACE_SHAPE`."""
    from PIL import Image  # an optional dependency that the voices do not need

    with Image.open(path) as image:
        if image.size != LFW_IMAGE_SIZE:
            raise ValueError(f"expected an image of size {LFW_IMAGE_SIZE}, got {image.size}")
        return np.asarray(image.convert("L").crop(FACE_BOX).resize(FACE_SHAPE[::-1]))


class Converter(NamedTuple):
    pattern: str
    convert_file: Callable[[Path], np.ndarray]
    output_name: str
    array_name: str


CONVERTERS = {
    "voices": Converter("*/*.wav", extract_voice_features, VOICES_FILE, "features"),
    "lfw": Converter("*/*.jpg", crop_face, LFW_FILE, "images"),
}


def convert_dataset(converter: Converter, source_directory: Path, output_directory: Path) -> str:
    """Write the .npz file to `output_directory`, and return a summary of its contents."""
    if not (paths := sorted(source_directory.glob(converter.pattern, case_sensitive=False))):
        raise ValueError(f"no file matches {source_directory / converter.pattern}")
    samples = []
    for path in paths:
        try:
            samples.append(converter.convert_file(path))
        except (ValueError, OSError, EOFError, wave.Error) as error:
            raise ValueError(f"cannot convert {path}: {error}") from error
    names, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
    arrays = {converter.array_name: np.stack(samples), "labels": labels.astype(np.int32)}
    np.savez_compressed(stream := io.BytesIO(), allow_pickle=False, **arrays)
    output_directory.mkdir(parents=True, exist_ok=True)
    write_atomic(output_path := output_directory / converter.output_name, stream.getvalue())
    return f"{output_path}: {len(labels):,} samples of {len(names):,} classes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=CONVERTERS)
    parser.add_argument("source", type=Path, metavar="SOURCE")
    parser.add_argument("data", type=Path, metavar="DATA", help="the output directory")
    options = parser.parse_args()
    try:
        print(convert_dataset(CONVERTERS[options.task], options.source, options.data))
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
