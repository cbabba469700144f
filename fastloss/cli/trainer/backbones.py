"""Networks that map images to embeddings."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from fastloss.cli.errors import InputError, wrap_read_errors
from fastloss.cli.readers.images import Shape


class PixelNormalizer(nn.Module):
    """Converts uint8 [B, H, W, C] to normalized floats [B, C, H, W] in channels-last memory format."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, mean: tuple[float, ...] = (0.5,), std: tuple[float, ...] = (0.5,)) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return ((images - self.mean) / self.std).permute(0, 3, 1, 2)


def _build_small_layers(shape: Shape, embedding_size: int) -> list[nn.Module]:
    """Build four 3 x 3 convolutions, with max pooling after the first three, and a linear projection."""
    if min(shape.height, shape.width) < 8:
        raise InputError(f"images of {shape.height} x {shape.width} are too small; pass an --image-size of at least 8")
    layers: list[nn.Module] = [PixelNormalizer()]
    in_channels = shape.channels
    for index, out_channels in enumerate((16, 32, 64, 64)):
        layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False), nn.BatchNorm2d(out_channels)]
        if index < 3:
            layers.append(nn.MaxPool2d(2))  # Pooling commutes with ReLU, and reduces its input to a quarter.
        layers.append(nn.ReLU(inplace=True))
        in_channels = out_channels
    in_features = in_channels * (shape.height // 8) * (shape.width // 8)
    return [*layers, nn.Flatten(), nn.Linear(in_features, embedding_size, bias=False)]


def _build_timm_layers(name: str, shape: Shape, embedding_size: int, pretrained: bool) -> list[nn.Module]:
    import timm  # The import takes seconds, and the small backbone does not need it.

    def create_model(**kwargs: Any) -> nn.Module:
        return timm.create_model(name, pretrained, num_classes=embedding_size, in_chans=shape.channels, **kwargs)

    if not timm.is_model(name):
        raise InputError(f"--backbone {name}: expected small, or a name from timm.list_models()")
    with wrap_read_errors(f"--backbone {name}", "a timm model"):
        try:
            model = create_model(img_size=(shape.height, shape.width))
        except TypeError:  # Only models with a fixed input size accept `img_size`.
            model = create_model()
    config = timm.data.resolve_model_data_config(model)
    return [PixelNormalizer(config["mean"][: shape.channels], config["std"][: shape.channels]), model]


def build_backbone(name: str, shape: Shape, embedding_size: int, pretrained: bool = False) -> nn.Module:
    """Build a network that takes uint8 images [B, H, W, C]. `name` is "small" or the name of a timm model.

    The final batch norm centers the embeddings, which margin losses need early in training.
    """
    if name == "small":
        layers = _build_small_layers(shape, embedding_size)
    else:
        layers = _build_timm_layers(name, shape, embedding_size, pretrained)
    backbone = nn.Sequential(*layers, nn.BatchNorm1d(embedding_size))
    return backbone.to(memory_format=torch.channels_last)


def build_feature_extractor(name: str, shape: Shape) -> nn.Module:
    """Build the pretrained timm model `name`, without the untrained projection and batch norm of `build_backbone`."""
    return nn.Sequential(*_build_timm_layers(name, shape, 0, pretrained=True)).to(memory_format=torch.channels_last)


def load_backbone(backbone: nn.Module, path: Path) -> None:
    with wrap_read_errors(path, "the weights of this backbone"):
        backbone.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
