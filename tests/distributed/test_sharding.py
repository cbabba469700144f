"""Heads on several gloo ranks, compared with one process on the concatenated batch."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import fastloss
from tests.heads import assert_close, compute_results, make_batch, plant_repface_cases, spread_centers
from tests.interpreter import speed_up_interpreter
from tests.ranks import run_ranks

NUM_CLASSES, EMBEDDING_SIZE, NUM_SAMPLES = 11, 8, 13
BATCH_SIZES = [(9, 4, 7), (0, 5, 1), (6, 6, 6), (8, 11, 3), (12, 0, 9)]  # for each call, the size on each rank

build_repface = functools.partial(fastloss.RepFaceLoss, NUM_CLASSES, EMBEDDING_SIZE)
build_margin_softmax = functools.partial(fastloss.MarginSoftmaxLoss, NUM_CLASSES, EMBEDDING_SIZE)
HEAD_BUILDERS = {
    "repface": lambda **options: build_repface(num_samples=NUM_SAMPLES, correction_start=3, **options),
    "repface_auto_start": lambda **options: build_repface(margin=fastloss.MagFace(), sub_centers=2, **options),
    "adaface_curricular": lambda **options: build_margin_softmax(
        margin=fastloss.AdaFace(), mining=fastloss.CurricularFace(), label_smoothing=0.1, **options
    ),
    "circle": lambda **options: build_margin_softmax(margin=fastloss.Circle(), **options),
    "elasticface": lambda **options: build_margin_softmax(
        margin=fastloss.ElasticFace(), label_smoothing=0.1, **options
    ),
}


def build_sharded_copy(reference, head_name, **options):
    """A sharded head with this rank's part of the state of `reference`."""
    head = HEAD_BUILDERS[head_name](process_group=dist.group.WORLD, device=reference.weight.device, **options)
    state = reference.state_dict()
    for key, (start, _) in head.get_sharded_layout().items():
        state[key] = state[key][start : start + len(head.state_dict()[key])]
    head.load_state_dict(state)
    return head


def isolate_from_other_ranks(head):
    head.replica_group = dist.new_subgroups(1)[0]
    return head


def make_global_batch(head, batch_sizes):
    """The embeddings, labels and sample indices of all ranks, and the slice that selects this rank's rows."""
    batch_sizes, rank = batch_sizes[: dist.get_world_size()], dist.get_rank()
    embeddings, labels = make_batch(head, sum(batch_sizes))
    labels[1::7] = -100
    indices = torch.randint_like(labels, NUM_SAMPLES) if getattr(head, "num_samples", None) else None
    return embeddings, labels, indices, slice(sum(batch_sizes[:rank]), sum(batch_sizes[: rank + 1]))


def assert_matches_single_process(head_name, backend, reduction, batch_sizes_by_call, device="cpu"):
    reference = isolate_from_other_ranks(HEAD_BUILDERS[head_name](reduction=reduction, device=device))
    is_repface = isinstance(reference, fastloss.RepFaceLoss)
    if head_name == "repface_auto_start":
        reference.share.fill_(0.27)  # the running top-1 rate, so that correction starts within these calls
    if is_repface:
        reference.class_rates[1:] = 0.9  # only class 0 is protected from filtering
    if head_name == "repface":
        spread_centers(reference).progress.fill_(0.9)
    head = build_sharded_copy(reference, head_name, reduction=reduction, backend=backend)
    local_centers = slice(head.shard.start * head.sub_centers, head.shard.stop * head.sub_centers)
    observed_decisions = set()
    for batch_sizes in batch_sizes_by_call:
        embeddings, labels, indices, local_rows = make_global_batch(reference, batch_sizes)
        if head_name == "repface":
            plant_repface_cases(reference, embeddings, labels, slice(-4, None))
        grad_loss = torch.randn(len(labels)) if reduction == "none" else None
        loss, grad_embeddings, grad_weight = compute_results(reference, embeddings, labels, grad_loss, indices=indices)
        expected = [
            loss[local_rows] if reduction == "none" else loss,
            dist.get_world_size() * grad_embeddings[local_rows],
            grad_weight[local_centers],
        ]
        *local_inputs, local_indices = (
            None if values is None else values[local_rows] for values in (embeddings, labels, grad_loss, indices)
        )
        assert_close(compute_results(head, *local_inputs, indices=local_indices), expected)
        if is_repface:
            observed_decisions |= set(
                zip(reference.stats.kept.tolist(), reference.stats.category.tolist(), strict=True)
            )
        assert head.stats.accuracy == reference.stats.accuracy
        for field in ("nearest_class", "target_cosine", *(("kept", "category") if is_repface else ())):
            torch.testing.assert_close(getattr(head.stats, field), getattr(reference.stats, field)[local_rows])
    torch.testing.assert_close(head.state_dict(), build_sharded_copy(reference, head_name).state_dict())
    for k in (1, 5):
        actual = head.predict(embeddings[local_rows], k)
        torch.testing.assert_close(actual, tuple(values[local_rows] for values in reference.predict(embeddings, k)))
    if head_name == "repface":
        torch.testing.assert_close(head.suspects(0), reference.suspects(0))
        assert len(head.suspects(0).indices)
        assert observed_decisions == {(False, 0), (True, 0), (True, 1), (True, 2)}
    assert not is_repface or head.stats.correcting


@pytest.mark.parametrize("world_size", [2, 3])
def test_sharded_head_matches_single_process(world_size):
    def run_rank():
        for head_name in HEAD_BUILDERS:
            for reduction in ("mean", "none"):
                assert_matches_single_process(head_name, "chunked", reduction, BATCH_SIZES)

    run_ranks(world_size, run_rank)


def test_sharded_head_matches_single_process_on_triton(device):
    """Both ranks use the same device."""

    def run_rank():
        speed_up_interpreter()
        assert_matches_single_process("repface", "triton", "mean", [(4, 3), (5, 2), (3, 3), (7, 9)], device)

    run_ranks(2, run_rank)


def test_fused_sgd_matches_torch_sgd_with_sampling_and_clipping():
    def run_rank():
        rank = dist.get_rank()
        head, reference = (
            fastloss.RepFaceLoss(301, 8, sample_rate=0.3, correction_start=1, process_group=dist.group.WORLD)
            for _ in range(2)
        )
        reference.load_state_dict(head.state_dict())
        optimizers = fastloss.optim.SGD(head, 0.01, 0.9), torch.optim.SGD(reference.parameters(), 0.01, 0.9)
        initial_center = head.weight[0].clone()
        torch.manual_seed(rank)
        for _ in range(3):
            batch = torch.randn(3 + rank, 8), torch.randint(301, (3 + rank,))
            for optimizer in optimizers:
                optimizer.zero_grad()
            head(*batch).backward()
            reference(*batch).backward()
            expected_norm = reference.shard.all_reduce_(reference.weight.grad.square().sum()).sqrt()
            assert reference.weight.grad.any(1).sum() == (46, 45)[rank]
            torch.testing.assert_close(torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0), expected_norm)
            reference.weight.grad /= expected_norm
            for optimizer in optimizers:
                optimizer.step()
        torch.testing.assert_close(head.weight, reference.weight)
        return initial_center

    assert not torch.equal(*run_ranks(2, run_rank))  # shards are initialized differently, even from the same seed


def test_replicated_head_in_ddp_tracks_samples_of_all_ranks():
    def run_rank():
        reference = HEAD_BUILDERS["repface"](margin=fastloss.AdaFace(), reduction="sum")
        head = copy.deepcopy(reference)
        head.seed += dist.get_rank()
        head.calls += 100 * dist.get_rank()  # as if only rank 0 had loaded a checkpoint
        isolate_from_other_ranks(reference)
        ddp_head = DistributedDataParallel(head)
        for batch_sizes in BATCH_SIZES:
            embeddings, labels, indices, local_rows = make_global_batch(reference, batch_sizes)
            head.zero_grad()
            ddp_head(embeddings[local_rows], labels[local_rows], indices=indices[local_rows]).backward()
            assert_close([2 * head.weight.grad], compute_results(reference, embeddings, labels, indices=indices)[2:])
        torch.testing.assert_close(head.state_dict(), reference.state_dict())

    run_ranks(2, run_rank)


def test_distributed_misuse_raises():
    def run_rank():
        embeddings, labels = torch.randn(2, 8), torch.arange(2)
        head = fastloss.MarginSoftmaxLoss(10, 8).requires_grad_(False)
        head(embeddings, labels)
        with pytest.raises(RuntimeError, match="nothing keeps their copies"):
            head.requires_grad_()(embeddings, labels)
        head = fastloss.MarginSoftmaxLoss(10, 8, process_group=dist.group.WORLD)
        head(embeddings, labels)
        with pytest.raises(RuntimeError, match="exclude_from_ddp"):
            DistributedDataParallel(head)(embeddings, labels)

        head = fastloss.MarginSoftmaxLoss(11, 8, process_group=dist.group.WORLD)
        initial_weight = head.weight.detach().clone()
        model = torch.nn.ModuleList([torch.nn.Linear(2, 2), head])
        _ddp_model = DistributedDataParallel(fastloss.exclude_from_ddp(model))
        loss = head(embeddings, labels)
        assert torch.equal(head.weight, initial_weight)
        functional_loss = fastloss.margin_softmax_loss(
            embeddings, initial_weight, labels, process_group=dist.group.WORLD
        )
        assert torch.equal(functional_loss, loss)
        with pytest.raises(ValueError, match="is 11, but"):  # on every rank, so that none blocks in a collective
            head(embeddings, labels + 10 * dist.get_rank())
        states = [None, None]
        dist.all_gather_object(states, head.state_dict())
        with pytest.raises(ValueError, match="this state dict holds classes"):
            head.load_state_dict(states[1 - dist.get_rank()])

    run_ranks(2, run_rank)


def test_communication_volume_depends_only_on_batch_shape():
    def run_rank():
        byte_counts = []

        def count_bytes(collective, input_index, *args, **kwargs):
            byte_counts[-1] += args[input_index].nbytes
            return collective(*args, **kwargs)

        for name, input_index in (("all_reduce", 0), ("all_gather", 1), ("broadcast", 0)):
            setattr(dist, name, functools.partial(count_bytes, getattr(dist, name), input_index))
        for num_classes, num_samples, batch_size, embedding_size in [
            (100, 100, 8, 16),
            (50_000, 10**6, 8, 16),
            (100, 100, 16, 16),
            (100, 100, 8, 32),
        ]:
            head = fastloss.RepFaceLoss(
                num_classes, embedding_size, num_samples=num_samples, correction_start=0, process_group=dist.group.WORLD
            )
            labels = torch.arange(batch_size)
            byte_counts.append(0)
            head(torch.randn(batch_size, embedding_size), labels)  # the first call also broadcasts rank 0's state
            byte_counts[-1] = 0
            head(torch.randn(batch_size, embedding_size, requires_grad=True), labels, indices=labels).backward()
        return byte_counts

    baseline, more_classes, larger_batch, larger_embeddings = run_ranks(2, run_rank)[0]
    assert baseline == more_classes < larger_embeddings < larger_batch < 2 * baseline
    assert (baseline, larger_batch, larger_embeddings) == (3344, 6544, 4880)  # docs/benchmarks.md quotes the first


def test_compiled_head_in_ddp_has_no_graph_break():
    def run_rank():
        head = fastloss.MarginSoftmaxLoss(10, 8)
        embeddings, labels = torch.randn(2, 8), torch.arange(2)
        expected = fastloss.margin_softmax_loss(embeddings, head.weight, labels)
        head.compile(fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(DistributedDataParallel(head)(embeddings, labels), expected)
        sharded_head = fastloss.RepFaceLoss(10, 8, process_group=dist.group.WORLD).eval()
        actual = torch.compile(sharded_head, backend="aot_eager")(embeddings, labels)
        torch.testing.assert_close(actual, sharded_head(embeddings, labels))

    run_ranks(2, run_rank)
