"""Pickled heads and state dicts from earlier releases load, and new pickles refer only to public names."""

import copy
import io
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fastloss
from fastloss.checkpoint import migration
from tests.checkpoint.saved_heads import (
    EMBEDDING_SIZE,
    NUM_CLASSES,
    RESUMED_STEPS,
    SAVED_STEPS,
    build_heads,
    train_head,
)
from tests.ranks import run_ranks

TESTS_DIRECTORY = Path(__file__).parents[1]
RELEASES = ["0.1.0", "0.2.0"]
HEAD_NAMES = {release: list(build_heads(release)) for release in RELEASES}


def load_fixture(release, **options):
    path = TESTS_DIRECTORY / f"checkpoint/pickles/heads-{release}.pt"
    return torch.load(path, weights_only=False, pickle_module=migration, **options)


def assert_resumed_losses(head, actual, recorded):
    """A head repeats the losses that its release recorded, except under RepFace's adaptive rule, which has changed."""
    assert torch.tensor(actual).isfinite().all()
    assert getattr(head, "adaptive", False) or actual == pytest.approx(recorded, rel=1e-4)


def assert_same_head(actual, expected):
    """Both have the same attributes and state, and train identically."""
    assert repr(actual) == repr(expected)
    for actual_module, expected_module in zip(actual.modules(), expected.modules(), strict=True):
        assert type(actual_module) is type(expected_module)
        assert vars(actual_module).keys() == vars(expected_module).keys()
    assert actual._describe_setup() == expected._describe_setup()
    losses = train_head(actual, RESUMED_STEPS)
    assert losses == train_head(expected, RESUMED_STEPS)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    return losses


@pytest.mark.parametrize(("release", "name"), [(release, name) for release in RELEASES for name in HEAD_NAMES[release]])
def test_migration_matches_state_dict(release, name):
    fixture = load_fixture(release)
    actual, resumed = fixture["model"][name], fixture["resumed"][name]
    expected = build_heads(release, adaptive=release != "0.1.0")[name]
    if release == "0.1.0" and name.startswith("repface"):
        expected.tau = 0.2  # its default in that release, and the value that None has under the fixed rule
    expected.load_state_dict(resumed["state"])
    assert_resumed_losses(expected, assert_same_head(actual, expected), resumed["losses"])

    for head in (actual, expected):
        head.remap_classes([1, 0, 2, 2, -1, 4], NUM_CLASSES + 1)
    assert_same_head(pickle.loads(pickle.dumps(actual)), expected)


@pytest.mark.parametrize("release", RELEASES)
def test_migration_keeps_shared_references_and_suspects(release):
    fixture = load_fixture(release)
    assert fixture["head"] is fixture["model"]["repface"]
    assert type(fixture["suspects"]) is fastloss.Suspects and len(fixture["suspects"].indices) > 0
    suspects = fixture["head"].suspects(-1.0)
    assert sorted(suspects.indices.tolist()) == sorted(fixture["suspects"].indices.tolist())


@pytest.mark.parametrize("release", RELEASES)
def test_migration_validates_per_class_margin(release):
    head = load_fixture(release, map_location="cpu")["model"]["combined"]
    with pytest.raises(ValueError, match=r"angle must have shape \[6\]"):
        head.margin.angle = torch.zeros(NUM_CLASSES + 1)


@pytest.mark.filterwarnings("ignore:Couldn.t retrieve source code")  # for which the old file format asks
def test_migration_loads_current_pickle_in_old_file_format():
    head, stream = build_heads("0.2.0")["repface"], io.BytesIO()
    torch.save(head, stream, _use_new_zipfile_serialization=False)
    stream.seek(0)
    assert_same_head(torch.load(stream, weights_only=False, pickle_module=migration), head)


@pytest.mark.parametrize("name", HEAD_NAMES["0.2.0"])
def test_load_state_dict_from_0_2_0(name):
    saved, head = torch.load(TESTS_DIRECTORY / "nn/saved/state_dicts-0.2.0.pt")[name], build_heads("0.2.0")[name]
    head.load_state_dict(saved["state"])
    torch.testing.assert_close(head.state_dict(), saved["state"], rtol=0, atol=0)
    assert_resumed_losses(head, train_head(head, RESUMED_STEPS), saved["losses"])


def test_pickle_refers_only_to_public_names():
    heads = build_heads("0.2.0")
    for head in heads.values():
        train_head(head, SAVED_STEPS)
    optimizers = [fastloss.optim.AdamW(head, 0.01) for head in heads.values()]
    objects = [heads, [head.stats for head in heads.values()], heads["repface"].suspects(-1.0)]
    objects += [fastloss.SphereFace(), fastloss.MagFace(), fastloss.margin_softmax_loss]
    instructions = pickletools.genops(pickle.dumps(objects, protocol=2))
    names = {argument for opcode, argument, _ in instructions if opcode.name == "GLOBAL"}
    public_names = {f"fastloss {name}" for name in fastloss.__all__}
    assert "fastloss RepFaceLoss" in names
    assert {name for name in names if name.startswith("fastloss")} <= public_names
    assert all(optimizer.head.fused_optimizer() is optimizer for optimizer in optimizers)


@pytest.mark.parametrize("name", HEAD_NAMES["0.2.0"])
@pytest.mark.parametrize("copy_object", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_copy_matches_original(name, copy_object):
    head = build_heads("0.2.0")[name]
    train_head(head, SAVED_STEPS)
    head_copy, stats_copy = copy_object((head, head.stats))
    for stats in (head_copy.stats, stats_copy):
        torch.testing.assert_close(stats.as_dict(), head.stats.as_dict(), rtol=0, atol=0, equal_nan=True)
    assert_same_head(head_copy, head)


def test_pickle_keeps_uninitialized_weight_check():
    head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE, device="meta").to_empty(device="cpu")
    with pytest.raises(RuntimeError, match="reset_parameters"):
        train_head(pickle.loads(pickle.dumps(head)), SAVED_STEPS)


def test_deepcopy_with_custom_getstate():
    class CustomStateMargin(fastloss.ArcFace):
        def __getstate__(self):
            return dict(vars(self))

    assert copy.deepcopy(CustomStateMargin(0.25)).m == 0.25


def test_deepcopy_keeps_process_group():
    def run_rank():
        head = fastloss.RepFaceLoss(NUM_CLASSES, EMBEDDING_SIZE, num_samples=12, process_group=dist.group.WORLD)
        head_copy = copy.deepcopy(head)
        assert head_copy.shard == head.shard and head_copy.get_sharded_layout() == head.get_sharded_layout()
        assert_same_head(head_copy, head)

    run_ranks(2, run_rank)
