"""`Projection` from docs/migration.md, used as in WeSpeaker: in DDP, outside its forward, with a margin schedule."""

import re
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import fastloss
from tests.integrations import toy_task
from tests.integrations.toy_task import EMBEDDING_SIZE, NUM_CLASSES, NUM_SAMPLES
from tests.ranks import run_ranks

MARGINS = (0.0, 0.1, 0.2, 0.2)


class SpeakerModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = toy_task.build_backbone()

    def forward(self, features):
        return self.layers(features)


def build_documented_projection():
    page = (Path(__file__).parents[2] / "docs" / "migration.md").read_text(encoding="utf-8")
    namespace = {"fastloss": fastloss}
    exec(re.search(r"```python\n(class Projection.*?)```", page, re.DOTALL)[1], namespace)
    return namespace["Projection"](NUM_CLASSES, EMBEDDING_SIZE, scale=32)


def test_projection_in_ddp_loads_weight_and_follows_margin_schedule():
    inputs, labels = toy_task.make_dataset().tensors

    def run_rank():
        model = SpeakerModel()
        model.add_module("projection", build_documented_projection())
        missing_keys, _ = model.load_state_dict({"projection.weight": toy_task.make_centers()}, strict=False)
        assert not [key for key in missing_keys if "projection" in key]
        ddp_model = DistributedDataParallel(model)
        optimizer = torch.optim.SGD(ddp_model.parameters(), lr=0.05)
        local_rows = torch.arange(NUM_SAMPLES).tensor_split(2)[dist.get_rank()]
        for margin in MARGINS:
            model.projection.update(margin=margin)
            optimizer.zero_grad()
            ddp_model.module.projection(ddp_model(inputs[local_rows]), labels[local_rows]).backward()
            optimizer.step()
        return model.projection.weight

    backbone, weight = toy_task.build_backbone(), nn.Parameter(toy_task.make_centers())
    optimizer = torch.optim.SGD([*backbone.parameters(), weight], lr=0.05)
    for margin in MARGINS:
        optimizer.zero_grad()
        loss = fastloss.margin_softmax_loss(backbone(inputs), weight, labels, margin=fastloss.ArcFace(margin), scale=32)
        loss.backward()
        optimizer.step()
    torch.testing.assert_close(run_ranks(2, run_rank), [weight, weight])
