"""Invalid input raises an error that names the argument, and changes no state."""

import copy
import inspect

import pytest
import torch

import fastloss
from tests.heads import assert_same_state, copy_state

EMBEDDINGS, LABELS = torch.randn(3, 8), torch.tensor([0, 1, 2])


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    ("overrides", "error_type", "message"),
    [
        ({"labels": torch.tensor([0, 10, 1])}, ValueError, r"labels\[1\] is 10, but labels must be in \[0, 10\)"),
        ({"labels": torch.tensor([0, -1, 1])}, ValueError, r"labels\[1\] is -1"),
        ({"labels": LABELS.float()}, TypeError, "labels must be an integer tensor, got torch.float32"),
        ({"labels": LABELS.bool()}, TypeError, "labels must be an integer"),
        ({"labels": [0, 1, 2]}, TypeError, "got list"),
        ({"labels": LABELS[:2]}, ValueError, r"labels must have shape \[3\].*got \[2\]"),
        ({"labels": LABELS.to("meta")}, ValueError, "labels must be on .* device, cpu, got meta"),
        ({"embeddings": EMBEDDINGS[:, :7]}, ValueError, r"\[batch, 8\], got \[3, 7\]"),
        ({"embeddings": EMBEDDINGS[0]}, ValueError, "embeddings must have shape"),
        ({"embeddings": EMBEDDINGS.long()}, TypeError, "embeddings must be a floating-point"),
        ({"embeddings": EMBEDDINGS.to("meta")}, ValueError, "weight's device"),
        ({"indices_tuple": LABELS}, ValueError, "indices_tuple must be None"),
        ({"indices": torch.tensor([0, 1, 5])}, ValueError, r"indices\[2\] is 5, but indices must be in \[0, 5\)"),
        ({"indices": LABELS[:1]}, ValueError, "indices must have shape"),
    ],
)
def test_forward_raises_for_invalid_argument(backend, overrides, error_type, message):
    head = fastloss.RepFaceLoss(10, 8, num_samples=5, margin=fastloss.AdaFace(), correction_start=0, backend=backend)
    initial_state = copy_state(head)
    with pytest.raises(error_type, match=message):
        head(**{"embeddings": EMBEDDINGS, "labels": LABELS, "indices": LABELS} | overrides)
    assert_same_state(copy_state(head), initial_state)


@pytest.mark.parametrize(
    "option",
    [
        {"num_classes": 1},
        {"num_classes": 10.0},
        {"embedding_size": 0},
        {"margin": 0.5},
        {"scale": 0},
        {"scale": float("nan")},
        {"scale": "64"},
        {"mining": "mv"},
        {"sub_centers": 0},
        {"sample_rate": 0},
        {"sample_rate": 10},
        {"reduction": "avg"},
        {"ignore_index": None},
        {"compute_dtype": torch.int8},
        {"max_workspace": 0},
        {"process_group": "world"},
        {"backend": "cuda"},
        {"dtype": torch.int32},
        {"num_samples": 0},
        {"tau": -1},
        {"beta": 2},
        {"alpha": None},
        {"num_auxiliary": 0},
        {"bank_slots": 0},
        {"correction_start": "soon"},
        {"correction_start": 0.5},
        {"protect_classes": "no"},
        {"label_smoothing": 0.1},
        {"interclass_threshold": 2},
        {"adaptive": "no"},
    ],
    ids=str,
)
def test_constructor_raises_for_invalid_option(option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        fastloss.RepFaceLoss(**{"num_classes": 10, "embedding_size": 8} | option)


def test_arcface_raises_for_margin_in_degrees():
    margin = fastloss.ArcFace()
    with pytest.raises(ValueError, match=r"m must be a finite number in \[0, 3.14159\], got 28.6"):
        margin.m = 28.6
    assert margin.m == 0.5


@pytest.mark.parametrize(
    ("options", "kwargs", "message"),
    [
        ({"max_workspace": 100}, {}, "max_workspace must be at least"),
        ({"backend": "triton", "dtype": torch.float64}, {}, "cannot run: .*float64"),
        ({}, {"indices": LABELS}, "num_samples"),
    ],
)
def test_forward_raises_for_unsupported_configuration(options, kwargs, message):
    head = fastloss.RepFaceLoss(10, 8, margin=fastloss.AdaFace(), **options)
    initial_state = copy_state(head)
    with pytest.raises(ValueError, match=message):
        head(EMBEDDINGS, LABELS, **kwargs)
    assert_same_state(copy_state(head), initial_state)


@pytest.mark.parametrize("head_type", [fastloss.MarginSoftmaxLoss, fastloss.RepFaceLoss])
def test_stats_fields_raise_before_first_call(head_type):
    stats = head_type(10, 8).stats
    fields = [name for name, _ in inspect.getmembers(type(stats), lambda member: isinstance(member, property))]
    assert "accuracy" in fields
    for field in fields:
        with pytest.raises(RuntimeError, match="not been called"):
            getattr(stats, field)
    with pytest.raises(RuntimeError, match="not been called"):
        stats.as_dict()


def test_predict_raises_for_k_above_num_classes():
    with pytest.raises(ValueError, match="k must be at most 10"):
        fastloss.MarginSoftmaxLoss(10, 8).predict(EMBEDDINGS, 11)


def test_backward_raises_for_create_graph():
    head = fastloss.MarginSoftmaxLoss(10, 8)
    with pytest.raises(RuntimeError, match="'reference' for create_graph"):
        torch.autograd.grad(head(EMBEDDINGS, LABELS), head.weight, create_graph=True)


def test_functional_raises_for_invalid_scale_or_sub_centers():
    head = fastloss.MarginSoftmaxLoss(10, 8)
    with pytest.raises(ValueError, match="scale must be"):
        fastloss.margin_softmax_loss(EMBEDDINGS, head.weight, LABELS, scale=torch.tensor(-64.0))
    with pytest.raises(ValueError, match="3 rows for each"):
        fastloss.margin_softmax_loss(EMBEDDINGS, head.weight, LABELS, sub_centers=3)


@pytest.mark.parametrize("head_type", [fastloss.MarginSoftmaxLoss, fastloss.RepFaceLoss])
def test_forward_accepts_singleton_time_dimension(head_type, device):
    def compute_outputs(head, embeddings, labels):
        loss = head(embeddings.requires_grad_(), labels)
        gradient = torch.autograd.grad(loss.sum(), embeddings)[0].view(3, 8)
        functional_loss = fastloss.margin_softmax_loss(embeddings, head.weight, labels, reduction="none")
        predictions = head.predict(embeddings, 2)
        head.imprint(embeddings, labels)
        return loss, gradient, functional_loss, predictions, head.weight

    head = head_type(10, 8, reduction="none", device=device)
    embeddings, labels = EMBEDDINGS.to(device, copy=True), LABELS.to(device)
    actual = compute_outputs(copy.deepcopy(head), embeddings[:, None], labels[:, None])
    torch.testing.assert_close(actual, compute_outputs(head, embeddings, labels), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"\[batch, 1, embedding_size\], got \[3, 2, 8\]"):
        head(embeddings[:, None].expand(3, 2, 8), labels)
