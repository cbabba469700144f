"""The heads in the fixtures of test_migration.py. As a script, it writes them with the release on `PYTHONPATH`:

    PYTHONPATH=path/to/release:. python tests/checkpoint/saved_heads.py 0.2.0

Never regenerate an existing fixture. The fixtures refer to this module's classes, so do not rename or move them.
"""

import copy
import sys
from pathlib import Path

import torch
from torch import nn

import fastloss

NUM_CLASSES, EMBEDDING_SIZE, NUM_SAMPLES = 6, 4, 12
SAVED_STEPS, RESUMED_STEPS = range(4), range(4, 7)


class CustomMargin(fastloss.Margin):
    def __init__(self, slope):
        super().__init__()
        self.slope, self.offset = slope, nn.Parameter(torch.tensor(0.3))

    def forward(self, cosine):
        return cosine - self.offset * torch.sigmoid(self.slope * cosine)


class CustomHead(fastloss.MarginSoftmaxLoss):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.register_buffer("class_counts", torch.arange(NUM_CLASSES))


def build_heads(release, **fixed_rule):
    """Only the options that `release` had. `fixed_rule` selects the RepFace rule of 0.1.0 in later releases."""

    def build_head(head_class=fastloss.MarginSoftmaxLoss, scale=8.0, **options):
        return head_class(NUM_CLASSES, EMBEDDING_SIZE, scale=scale, backend="chunked", **options)

    heads = {
        "adaface": build_head(margin=fastloss.AdaFace(0.3), mining=fastloss.CurricularFace(), sub_centers=2),
        "elastic": build_head(margin=fastloss.ElasticFace(0.4, 0.1), mining=fastloss.MVSoftmax(1.2), sample_rate=0.5),
        "combined": build_head(margin=fastloss.CombinedMargin(0.3, 0.2), label_smoothing=0.1, reduction="sum"),
        "custom": build_head(CustomHead, margin=CustomMargin(3)),
        "repface": build_head(fastloss.RepFaceLoss, num_samples=NUM_SAMPLES, correction_start=1, **fixed_rule),
        "repface_without_bank": build_head(fastloss.RepFaceLoss, margin=fastloss.CosFace(), beta=0.8, **fixed_rule),
    }
    if release != "0.1.0":
        heads["per_class"] = build_head(
            margin=fastloss.ArcFace(torch.linspace(0.1, 0.5, NUM_CLASSES)),
            mining=fastloss.InterTopK(2),
            scale=nn.Parameter(torch.tensor(8.0)),
            class_weights=torch.linspace(1, 2, NUM_CLASSES),
        )
    return heads


def train_head(head, steps):
    """Returns the losses. The weight has a fused optimizer, and neither optimizer has any state."""
    optimizers = [fastloss.optim.SGD(head, 0.01)]
    if other_parameters := [parameter for parameter in head.parameters() if parameter is not head.weight]:
        optimizers.append(torch.optim.SGD(other_parameters, 0.01))
    losses = []
    for step in steps:
        indices = (torch.arange(8) + 5 * step) % NUM_SAMPLES
        embeddings = ((indices[:, None] + 1.0) * torch.arange(1, EMBEDDING_SIZE + 1)).sin()
        loss = head(embeddings, indices % NUM_CLASSES, indices=indices if getattr(head, "num_samples", 0) else None)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def write_fixtures(release):
    torch.manual_seed(0)
    heads, tests_directory = build_heads(release), Path(__file__).parents[1]
    for head in heads.values():
        train_head(head, SAVED_STEPS)
    resumed = {
        name: {"state": head.state_dict(), "losses": train_head(copy.deepcopy(head), RESUMED_STEPS)}
        for name, head in heads.items()
    }
    contents = {"model": nn.ModuleDict(heads), "head": heads["repface"], "suspects": heads["repface"].suspects(-1.0)}
    torch.save(contents | {"resumed": resumed}, tests_directory / f"checkpoint/pickles/heads-{release}.pt")
    if release != "0.1.0":  # which has its own state dict fixtures
        torch.save(resumed, tests_directory / f"nn/saved/state_dicts-{release}.pt")


if __name__ == "__main__":
    from tests.checkpoint import saved_heads  # so that the pickles name this module instead of `__main__`

    saved_heads.write_fixtures(sys.argv[1])
