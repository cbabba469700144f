"""The initial centers of a large head, and the limits on its size."""

import pytest
import torch

import fastloss
from fastloss.nn import initialization
from tests.heads import use_num_threads


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_parallel_initialization_follows_seed_on_any_number_of_threads(monkeypatch, dtype):
    monkeypatch.setattr(initialization, "MIN_PARALLEL_ELEMENTS", 1)
    monkeypatch.setattr(initialization, "BLOCK_ELEMENTS", 1000)

    def draw_weight(seed, num_threads):
        torch.manual_seed(seed)
        with use_num_threads(num_threads):
            return fastloss.MarginSoftmaxLoss(1001, 64, dtype=dtype).weight.detach().float()

    weight = draw_weight(0, 1)
    assert torch.equal(weight, draw_weight(0, 3))
    assert len(torch.cat([weight, draw_weight(1, 1)]).unique(dim=0)) == 2002
    assert weight.std().item() == pytest.approx(0.01, rel=0.03) and abs(weight.mean()) < 3e-4


@pytest.mark.parametrize("head_type", [fastloss.MarginSoftmaxLoss, fastloss.RepFaceLoss])
@pytest.mark.parametrize(("num_classes", "sub_centers"), [(2**31, 1), (2**30, 2)])
def test_head_rejects_size_beyond_index_limit_before_allocating(head_type, num_classes, sub_centers):
    with pytest.raises(ValueError, match="num_classes"):
        head_type(num_classes, 512, sub_centers=sub_centers)
    with pytest.raises(ValueError, match="num_classes"):
        head_type(2, 512, sub_centers=sub_centers).remap_classes([0, 1], num_classes)
