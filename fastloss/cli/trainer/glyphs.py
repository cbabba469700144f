"""Generates a synthetic dataset of randomly distorted characters from matplotlib's bundled fonts."""

import math
import unicodedata
from pathlib import Path

import matplotlib
import numpy as np
import torch
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from fastloss.cli.readers.arrays import ImageArray
from fastloss.cli.readers.datasets import IdentityDataset
from fastloss.cli.readers.images import Shape

FONT_FILES = ("DejaVuSans.ttf", "DejaVuSans-Bold.ttf", "DejaVuSerif.ttf", "DejaVuSansMono.ttf")
IMAGE_SIZE = 28
SHAPE = Shape(IMAGE_SIZE, IMAGE_SIZE, 1)
FLIP_FRACTION = 0.4
# ArcFace's best settings at that label noise, of those in docs/benchmarks.md.
TUNED_SCALE, TUNED_MARGIN = 8.0, 0.2
CANVAS_SIZE = 2 * IMAGE_SIZE
MAX_CORRELATION = 0.9  # Characters with a higher correlation, such as Latin A and Greek Alpha, are duplicates.


def _render_glyph(font: ImageFont.FreeTypeFont, character: str) -> np.ndarray | None:
    """Render `character` centered and scaled to 70% of the canvas. Return None if the glyph is blank or tiny."""
    image = Image.new("L", (3 * CANVAS_SIZE, 3 * CANVAS_SIZE))
    ImageDraw.Draw(image).text((CANVAS_SIZE, CANVAS_SIZE), character, fill=255, font=font)
    glyph = image.crop(image.getbbox() or (0, 0, 1, 1))
    if min(glyph.size) < CANVAS_SIZE / 4:
        return None
    width, height = (round(size * 0.7 * CANVAS_SIZE / max(glyph.size)) for size in glyph.size)
    canvas = Image.new("L", (CANVAS_SIZE, CANVAS_SIZE))
    canvas.paste(glyph.resize((width, height)), ((CANVAS_SIZE - width) // 2, (CANVAS_SIZE - height) // 2))
    return np.array(canvas)


def _sample_characters(num_characters: int, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """Sample visually distinct characters.

    Each maps to its glyphs in the fonts that contain it: [num_fonts, CANVAS_SIZE, CANVAS_SIZE].
    """
    paths = [str(Path(matplotlib.get_data_path(), "fonts", "ttf", name)) for name in FONT_FILES]
    fonts = [(ImageFont.truetype(path, CANVAS_SIZE), FT2Font(path).get_charmap()) for path in paths]
    characters = [chr(code_point) for code_point in sorted(fonts[0][1]) if code_point < 0x2E00]
    characters = [
        character
        for character in characters
        if unicodedata.category(character) in ("Lu", "Ll", "Lo", "Nd", "Sc", "Sm")
        and unicodedata.bidirectional(character) not in ("R", "AL")
        and not unicodedata.decomposition(character)
    ]
    glyphs_by_character: dict[str, torch.Tensor] = {}
    descriptors = torch.zeros(num_characters, (CANVAS_SIZE // 4) ** 2)
    for index in torch.randperm(len(characters), generator=generator).tolist():
        character = characters[index]
        rendered = [_render_glyph(font, character) for font, charmap in fonts if ord(character) in charmap]
        if rendered[0] is None:
            continue
        glyphs = torch.from_numpy(np.stack([glyph for glyph in rendered if glyph is not None])) / 255
        descriptor = F.avg_pool2d(glyphs[:1], 4).flatten()
        descriptor = F.normalize(descriptor - descriptor.mean(), dim=0)
        if (descriptors @ descriptor).max() < MAX_CORRELATION:
            descriptors[len(glyphs_by_character)] = descriptor
            glyphs_by_character[character] = glyphs
            if len(glyphs_by_character) == num_characters:
                return glyphs_by_character
    raise ValueError(f"the fonts have {len(glyphs_by_character)} distinct characters; expected {num_characters}")


def _distort_glyphs(glyphs: torch.Tensor, num_images: int, generator: torch.Generator) -> torch.Tensor:
    """Return randomly rotated, sheared and warped samples of `glyphs`: uint8 [num_images, IMAGE_SIZE, IMAGE_SIZE]."""

    def sample_noise(*shape: int) -> torch.Tensor:
        return torch.randn(num_images, *shape, generator=generator)

    sampled_glyphs = glyphs[torch.randint(len(glyphs), (num_images, 1), generator=generator)]
    rotation = sample_noise(1, 1) * math.radians(10) * torch.tensor([[0.0, -1, 0], [1, 0, 0]])
    affine = torch.eye(2, 3) + rotation + 0.08 * sample_noise(2, 3)
    grid = F.affine_grid(affine, [num_images, 1, CANVAS_SIZE, CANVAS_SIZE], align_corners=False)
    grid += F.interpolate(0.06 * sample_noise(2, 5, 5), CANVAS_SIZE, mode="bicubic").permute(0, 2, 3, 1)
    images = F.avg_pool2d(F.grid_sample(sampled_glyphs, grid, align_corners=False), CANVAS_SIZE // IMAGE_SIZE)
    return (255 * images[:, 0]).round().byte()


def generate_glyphs(
    num_train_classes: int = 600, num_eval_classes: int = 150, images_per_class: int = 20
) -> tuple[IdentityDataset, IdentityDataset]:
    """Return a training set and an evaluation set with disjoint characters. The result is deterministic."""
    generator = torch.Generator().manual_seed(0)
    characters = _sample_characters(num_train_classes + num_eval_classes, generator)
    images = torch.cat([_distort_glyphs(glyphs, images_per_class, generator) for glyphs in characters.values()])
    class_names = np.repeat(list(characters), images_per_class)
    dataset = IdentityDataset.from_class_names(ImageArray(images[..., None].numpy(), "glyphs"), class_names)
    train_mask = np.arange(len(dataset)) < num_train_classes * images_per_class
    return dataset.select_samples(train_mask), dataset.select_samples(~train_mask)


def convert_to_tensors(dataset: IdentityDataset) -> TensorDataset:
    """Return the uint8 images [N, H, W, 1] and the labels of a set of glyphs."""
    pixels = np.stack([dataset.images.load_pixels(index, SHAPE) for index in dataset.image_indices])
    return TensorDataset(torch.from_numpy(pixels), torch.from_numpy(dataset.labels))
