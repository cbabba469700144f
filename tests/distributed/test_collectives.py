"""The gloo side group that gathers CPU data when the main group is NCCL. These tests force it for gloo groups too."""

import datetime
import gc
import inspect

import pytest
import torch
import torch.distributed as dist

import fastloss
from fastloss.distributed import collectives
from tests.ranks import TIMEOUT, run_ranks

NUM_CLASSES, EMBEDDING_SIZE = 11, 8
needs_unsorted_ranks = pytest.mark.skipif(
    "sort_ranks" not in inspect.signature(dist.new_group).parameters, reason="this PyTorch always sorts the ranks"
)


def run_with_side_group(world_size, function):
    def run_patched():
        collectives._supports_cpu = lambda group: False
        return function()

    return run_ranks(world_size, run_patched)


def build_head(group, backend="chunked", **options):
    return fastloss.MarginSoftmaxLoss(
        NUM_CLASSES, EMBEDDING_SIZE, reduction="none", process_group=group, backend=backend, **options
    )


def assert_losses_match_unsharded(head):
    """Each rank passes a different number of rows."""
    generator, batch_size = torch.Generator().manual_seed(0), 3 + 2 * dist.get_rank()
    weight = torch.randn(NUM_CLASSES, EMBEDDING_SIZE, generator=generator)
    head.weight.data.copy_(weight[head.shard.start : head.shard.stop])
    embeddings, labels = torch.randn(batch_size, EMBEDDING_SIZE), torch.randint(NUM_CLASSES, (batch_size,))
    expected = fastloss.margin_softmax_loss(embeddings, weight, labels, reduction="none", backend="reference")
    torch.testing.assert_close(head(embeddings, labels), expected)
    assert collectives._side_groups[head.shard.group] is not None


def test_new_group_works_before_and_after_head_on_subgroup():
    def run_rank():
        dist.new_group([0])
        subgroup = dist.new_group([0, 1])
        if dist.get_rank() < 2:
            assert_losses_match_unsharded(build_head(subgroup))
        total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(total, group=dist.new_group(timeout=TIMEOUT))
        return total.item()

    assert run_with_side_group(3, run_rank) == [6, 6, 6]


@needs_unsorted_ranks
def test_side_group_preserves_unsorted_rank_order():
    def run_rank():
        group = dist.new_group([1, 0], sort_ranks=False)
        assert_losses_match_unsharded(build_head(group))
        return collectives.all_gather_objects(group, dist.get_rank())

    assert run_with_side_group(2, run_rank) == [[1, 0], [1, 0]]


def test_side_group_inherits_timeout():
    timeout = datetime.timedelta(seconds=2**13)  # exact in float32, through which PyTorch 2.16 returns it

    def run_rank():
        group = dist.new_group(timeout=timeout)
        assert_losses_match_unsharded(build_head(group))
        return collectives._side_groups[group].options._timeout

    assert run_with_side_group(2, run_rank) == [timeout, timeout]


def test_all_gather_objects_with_different_sizes():
    values = [None, {"report": "x" * 5000}, (3, b"\0 ")]

    def run_rank():
        with pytest.raises(ValueError, match=r"scale is 20\.0 on rank 0, 21\.0 on rank 1, 22\.0 on rank 2"):
            assert_losses_match_unsharded(build_head(dist.group.WORLD, scale=20.0 + dist.get_rank()))
        with torch.device("meta"):
            return collectives.all_gather_objects(dist.group.WORLD, values[dist.get_rank()])

    assert run_with_side_group(3, run_rank) == [values] * 3


def test_side_group_is_reused_and_freed_with_parent_group():
    def run_rank():
        group = dist.new_group()
        heads = [build_head(group), build_head(group, "auto")]  # "auto" gathers the results of the kernel self-test
        assert_losses_match_unsharded(heads[0])
        side_group = collectives._side_groups[group]
        for index in (1, 0, 1):
            assert_losses_match_unsharded(heads[index])
        assert list(collectives._side_groups.values()) == [side_group]
        dist.barrier()
        dist.destroy_process_group(group)
        del group, heads, side_group
        gc.collect()
        return len(collectives._side_groups)

    assert run_with_side_group(2, run_rank) == [0, 0]


def test_side_group_after_parent_group_is_recreated(tmp_path):
    def run_rank():
        rank = dist.get_rank()
        for index in range(2):
            dist.barrier()
            dist.destroy_process_group()
            dist.init_process_group("gloo", (tmp_path / str(index)).as_uri(), TIMEOUT, world_size=2, rank=rank)
            assert_losses_match_unsharded(build_head(dist.group.WORLD))
            for _ in range(2):
                group = dist.new_group()
                assert_losses_match_unsharded(build_head(group))
                dist.barrier()
                dist.destroy_process_group(group)

    run_with_side_group(2, run_rank)


def test_create_side_group_does_not_reuse_store_keys():
    """A rank that read the address which a destroyed side group left in the store would fail to connect."""

    def run_rank():
        stale_keys = []

        def create_backend(store, *_):
            stale_keys.append(store.check([key := f"address/{dist.get_rank()}"]))
            store.set(key, "address")
            dist.barrier()

        dist.ProcessGroupGloo = create_backend
        for _ in range(3):
            collectives._create_side_group(dist.group.WORLD)
        return stale_keys

    assert run_with_side_group(2, run_rank) == [[False] * 3] * 2


@pytest.mark.parametrize(
    "options",
    [{}, pytest.param({"sort_ranks": False}, marks=needs_unsorted_ranks)],
    ids=["sorted_ranks", "unsorted_ranks"],
)
def test_checkpoint_remapping_and_suspects_on_subgroup(tmp_path, options):
    def build_repface(group=None):
        return fastloss.RepFaceLoss(
            NUM_CLASSES, EMBEDDING_SIZE, num_samples=8, correction_start=0, process_group=group, backend="chunked"
        )

    def load_remap_and_save(head, path):
        fastloss.checkpoint.load(tmp_path / "initial", head)
        suspects = head.suspects(min_score=-2.0)
        head.remap_classes(torch.arange(NUM_CLASSES).roll(1), NUM_CLASSES)
        fastloss.checkpoint.save(path, head)
        return suspects.indices.sort().values

    def run_rank():
        group = dist.new_group([2, 0], **options)
        if dist.get_rank() == 1:
            return None
        indices = load_remap_and_save(build_repface(group), tmp_path / "sharded")
        assert collectives._side_groups[group] is not None
        return indices

    expected, actual = build_repface(), build_repface()
    expected(torch.randn(8, EMBEDDING_SIZE), torch.arange(8), indices=torch.arange(8))
    fastloss.checkpoint.save(tmp_path / "initial", expected)
    expected_indices = load_remap_and_save(expected, tmp_path / "unsharded")
    assert len(expected_indices)
    torch.testing.assert_close(run_with_side_group(3, run_rank)[::2], [expected_indices] * 2)
    fastloss.checkpoint.load(tmp_path / "sharded", actual)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
