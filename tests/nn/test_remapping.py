"""`remap_classes` and `remap_samples` renumber all per-class and per-sample state. `imprint` sets class centers."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fastloss
from fastloss import checkpoint
from tests.heads import assert_same_state, copy_state
from tests.ops.margin_softmax.test_workspace import PeakMemoryMode
from tests.ranks import run_ranks

NUM_CLASSES, EMBEDDING_SIZE, NUM_SAMPLES = 11, 16, 44
OPTIMIZERS = {
    "torch_optim": lambda head: torch.optim.AdamW(head.parameters(), 0.01),
    "fused": lambda head: fastloss.optim.SGD(head, 1e-3, momentum=0.9),
}
MAPPING = torch.tensor([3, 3, -1, 0, 1, 2, 4, 7, 6, 8, -1])  # 0 and 1 merge; 5 and 9 to 12 are new


def build_head(head_type=fastloss.RepFaceLoss, num_classes=NUM_CLASSES, num_samples=NUM_SAMPLES, **options):
    """Returns the same head on any number of ranks. With alpha=-2, the random auxiliary classes have no effect."""
    generator = torch.Generator().manual_seed(0)
    margins, class_weights = torch.rand(2, num_classes, generator=generator)
    options |= {
        "margin": fastloss.ArcFace(margins / 2),
        "class_weights": 1 + class_weights,
        "scale": 16,
        "dtype": torch.float64,
    }
    if head_type is fastloss.RepFaceLoss:
        options |= {"num_samples": num_samples, "correction_start": 0, "adaptive": False, "alpha": -2}
    head = head_type(num_classes, EMBEDDING_SIZE, **options)
    head.seed.fill_(1)
    noise = torch.randn(num_classes, head.sub_centers, EMBEDDING_SIZE, generator=generator)
    centers = torch.eye(num_classes, EMBEDDING_SIZE)[:, None] + 0.1 * noise
    head.weight.data.copy_(centers[head.shard.start : head.shard.stop].flatten(0, 1))
    return head


def make_dataset():
    """Returns embeddings and labels. Samples 0, 1, 3 and 4 are mislabeled as classes 1, 0, 2 and 5."""
    true_labels = torch.arange(NUM_SAMPLES) % NUM_CLASSES
    noise = 0.1 * torch.randn(NUM_SAMPLES, EMBEDDING_SIZE, generator=torch.Generator().manual_seed(1))
    labels = torch.cat([torch.tensor([1, 0, 2, 2, 5]), true_labels[5:]])
    return (torch.eye(NUM_CLASSES, EMBEDDING_SIZE)[true_labels] + noise).double(), labels


def run_steps(head, optimizer, class_mapping=None, sample_mapping=None):
    embeddings, labels = make_dataset()
    labels = labels if class_mapping is None else class_mapping[labels]
    indices = torch.arange(NUM_SAMPLES) if sample_mapping is None else sample_mapping
    local_rows = torch.arange(NUM_SAMPLES).chunk(head.shard.world_size)[head.shard.rank]
    for _ in range(3):
        optimizer.zero_grad()
        (loss := head(embeddings[local_rows], labels[local_rows], indices=indices[local_rows])).backward()
        optimizer.step()
    return loss


def check_permutation(group=None):
    class_mapping, sample_mapping = torch.randperm(NUM_CLASSES), torch.randperm(NUM_SAMPLES)
    for name, sub_centers in (("torch_optim", 2), ("fused", 1)):
        head, reference = (build_head(sub_centers=sub_centers, process_group=group) for _ in range(2))
        optimizer, reference_optimizer = OPTIMIZERS[name](head), OPTIMIZERS[name](reference)
        _retained_loss = run_steps(head, optimizer)  # its graph refers to the weight from before the remap
        run_steps(reference, reference_optimizer)
        head.remap_classes(class_mapping, NUM_CLASSES, optimizer)
        head.remap_samples(sample_mapping.tolist(), NUM_SAMPLES)
        torch.testing.assert_close(
            run_steps(head, optimizer, class_mapping, sample_mapping), run_steps(reference, reference_optimizer)
        )
        head.remap_classes(class_mapping.argsort().numpy(), NUM_CLASSES, [optimizer])
        head.remap_samples(sample_mapping.argsort(), NUM_SAMPLES)
        head.averages.copy_(reference.averages)  # they depend on auxiliary classes, which are drawn by index
        torch.testing.assert_close(head.state_dict(), reference.state_dict())
        torch.testing.assert_close(optimizer.state[head.weight], reference_optimizer.state[reference.weight])


def test_remap_permutation_does_not_change_training():
    check_permutation()
    run_ranks(3, lambda: check_permutation(dist.group.WORLD))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_remap_classes_merges_drops_and_adds(name):
    head = build_head()
    optimizer = OPTIMIZERS[name](head)
    _retained_loss = run_steps(head, optimizer)  # its graph refers to the weight from before the remap
    moment_key = "exp_avg" if name == "torch_optim" else "momentum_buffer"

    def get_per_class_tensors():
        return [
            head.weight,
            optimizer.state[head.weight][moment_key],
            head.class_rates,
            head.margin.m,
            head.class_weights,
        ]

    old_tensors = [tensor.detach().clone() for tensor in get_per_class_tensors()]
    assert sorted(head.suspects().indices.tolist()) == [0, 1, 3, 4]
    head.remap_classes(MAPPING, 13, optimizer)
    for old, new in zip(old_tensors, get_per_class_tensors(), strict=True):
        assert torch.equal(new[[0, 1, 2, 4, 7, 6, 8]], old[3:10])
        torch.testing.assert_close(new[3], old[:2].mean(0))
    weight, state, rates, margins, _ = (tensor[[5, 9, 10, 11, 12]] for tensor in get_per_class_tensors())
    assert 0.005 < weight.std() < 0.02
    assert not state.any() and not rates.any()
    torch.testing.assert_close(margins, old_tensors[3].mean().expand(5))
    assert [field.tolist() for field in head.suspects()[:3]] == [[4], [2], [1]]
    assert run_steps(head, optimizer, MAPPING.where(MAPPING >= 0, -100)).isfinite()
    assert head.predict(torch.ones(1, EMBEDDING_SIZE).double(), 13)[1].max() == 12


def test_remap_classes_updates_omitted_fused_optimizer_in_inference_mode():
    head, reference, class_mapping = build_head(), build_head(), torch.randperm(NUM_CLASSES)
    optimizer, reference_optimizer = OPTIMIZERS["fused"](head), OPTIMIZERS["fused"](reference)
    run_steps(head, optimizer)
    run_steps(reference, reference_optimizer)
    with torch.inference_mode():
        head.remap_classes(class_mapping, NUM_CLASSES)
        head.remap_samples(torch.arange(NUM_SAMPLES), NUM_SAMPLES)
    torch.testing.assert_close(run_steps(head, optimizer, class_mapping), run_steps(reference, reference_optimizer))


def test_remap_classes_does_not_affect_other_head_with_same_margin():
    values, mapping = torch.arange(NUM_CLASSES) / 20, torch.arange(NUM_CLASSES).roll(1)
    margin = fastloss.ArcFace(values)
    first_head, second_head = (fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE, margin=margin) for _ in range(2))
    for head in (first_head, second_head):
        assert torch.equal(second_head.margin.m, values)
        head.remap_classes(mapping, NUM_CLASSES)
    assert torch.equal(first_head.margin.m[mapping], values) and torch.equal(margin.m[mapping], values)


def test_remap_classes_raises_for_per_class_parameter_of_custom_margin():
    class LearnedMargin(fastloss.Margin):
        def __init__(self):
            super().__init__()
            self.m = torch.nn.Parameter(torch.zeros(NUM_CLASSES))

    with pytest.raises(ValueError, match=r"head\.margin\.m has a value for each class"):
        fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE, margin=LearnedMargin()).remap_classes(MAPPING, 13)


def test_remap_classes_lets_rprop_update_new_class():
    head = build_head(fastloss.MarginSoftmaxLoss)
    run_steps(head, optimizer := torch.optim.Rprop(head.parameters()))
    head.remap_classes(torch.arange(NUM_CLASSES), NUM_CLASSES + 1, optimizer)
    initial_center = head.weight[-1].detach().clone()
    run_steps(head, optimizer)
    assert not torch.equal(head.weight[-1], initial_center)


def test_remap_classes_keeps_sub_centers_of_first_merged_class():
    head = build_head(fastloss.MarginSoftmaxLoss, sub_centers=3)
    old_weight = head.weight.detach().clone()
    head.remap_classes(MAPPING, 9)
    assert torch.equal(head.weight[9:12], old_weight[:3])


def test_checkpoint_load_with_mappings_and_different_world_size(tmp_path):
    sample_mapping = torch.where(torch.arange(NUM_SAMPLES) < 4, -1, NUM_SAMPLES + 5 - torch.arange(NUM_SAMPLES))
    head = build_head()
    run_steps(head, optimizer := OPTIMIZERS["torch_optim"](head))
    checkpoint.save(tmp_path, head, optimizer)
    head.remap_classes(MAPPING, 13, optimizer)
    head.remap_samples(sample_mapping, 50)
    expected = head.state_dict() | {"exp_avg": optimizer.state[head.weight]["exp_avg"]}
    mapped_classes = MAPPING[MAPPING >= 0]
    is_new, initial_state = ~torch.isin(torch.arange(13), mapped_classes), build_head(num_classes=13).state_dict()
    for key in head.list_per_class_keys():  # a new class keeps the value that it has in the loading head
        expected[key] = torch.where(is_new, initial_state[key], expected[key])

    def run_rank():
        new_head = build_head(num_classes=13, num_samples=50, process_group=dist.group.WORLD)
        new_optimizer, state_before_load = OPTIMIZERS["torch_optim"](new_head), copy_state(new_head)
        with pytest.raises(checkpoint.CheckpointError, match=r"shape \[11\]"):
            checkpoint.load(tmp_path, new_head, new_optimizer, class_mapping=MAPPING[1:], sample_mapping=sample_mapping)
        assert_same_state(copy_state(new_head), state_before_load)
        checkpoint.load(tmp_path, new_head, new_optimizer, class_mapping=MAPPING, sample_mapping=sample_mapping)
        state = copy_state(new_head) | {"exp_avg": new_optimizer.state[new_head.weight]["exp_avg"]}
        checkpoint.load_weight(tmp_path, new_head, class_mapping=MAPPING)
        return state, set(new_head.get_sharded_layout()) | {"exp_avg"}, new_head.weight.detach()

    states, (sharded_keys, *_), weights = zip(*run_ranks(3, run_rank), strict=True)
    actual = states[0] | {key: torch.cat([state[key] for state in states]) for key in sharded_keys}
    for weight in (actual.pop("weight"), torch.cat(weights)):
        torch.testing.assert_close(weight[mapped_classes], expected["weight"][mapped_classes])
    del actual["shard_range"], expected["weight"]
    torch.testing.assert_close(actual, expected)


def test_remap_classes_allocates_one_extra_tensor_at_a_time(monkeypatch):
    monkeypatch.setattr("fastloss.nn.remapping.CHUNK_ELEMENTS", 2**14)
    head = fastloss.MarginSoftmaxLoss(4000, 512)
    optimizer, weight_bytes = fastloss.optim.AdamW(head, 0.1), head.weight.nbytes
    with PeakMemoryMode() as memory:
        head.weight.data = head.weight.data.clone()
        optimizer.state[head.weight] = {name: torch.ones_like(head.weight) for name in ("exp_avg", "exp_avg_sq")}
        memory.peak_bytes = initial_bytes = 3 * weight_bytes
        head.remap_classes(torch.randperm(4000), 4000, optimizer)
    assert weight_bytes <= memory.peak_bytes - initial_bytes < 1.1 * weight_bytes


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda head, optimizer: head.remap_classes(MAPPING[1:], 13, optimizer), r"shape \[11\]"),
        (lambda head, optimizer: head.remap_classes(MAPPING, 8, optimizer), r"mapping\[9\] is 8"),
        (lambda head, optimizer: head.remap_classes(MAPPING - 1, 13, optimizer), r"mapping\[2\] is -2"),
        (lambda head, optimizer: head.remap_classes(MAPPING.float(), 13, optimizer), "dtype"),
        (lambda head, optimizer: head.remap_classes({0: 1}, 13, optimizer), "list of integers"),
        (lambda head, optimizer: head.remap_classes(MAPPING * 0, 1, optimizer), "num_classes"),
        (lambda head, optimizer: head.remap_classes(MAPPING, 13, [optimizer, head]), "must be optimizers"),
        (
            lambda head, optimizer: head.remap_classes(MAPPING, 13, [optimizer, make_adafactor(head)]),
            "does not have one row per class",
        ),
        (
            lambda head, _: head.remap_classes(MAPPING, 13, OPTIMIZERS["torch_optim"](build_head())),
            "none of the optimizers",
        ),
        (lambda head, optimizer: head.remap_samples(torch.arange(NUM_SAMPLES), 10), r"mapping\[10\] is 10"),
        (lambda head, optimizer: head.imprint(torch.zeros(2, EMBEDDING_SIZE), torch.arange(2)), "no direction"),
        (lambda head, optimizer: head.imprint(torch.ones(2, EMBEDDING_SIZE), torch.tensor([0, 11])), "is 11"),
    ],
)
def test_invalid_remap_or_imprint_raises_and_keeps_state(invalid_call, message):
    head = build_head()
    run_steps(head, optimizer := OPTIMIZERS["torch_optim"](head))
    initial_state = copy_state(head), copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call(head, optimizer)
    torch.testing.assert_close((head.state_dict(), optimizer.state_dict()["state"]), initial_state, rtol=0, atol=0)


def make_adafactor(head):
    optimizer = torch.optim.Adafactor(head.parameters())
    optimizer.state[head.weight]["col_var"] = torch.ones(1, EMBEDDING_SIZE)
    return optimizer


def check_imprint(group=None):
    head, (embeddings, labels) = build_head(sub_centers=2, process_group=group), make_dataset()
    mean_norm = build_head(sub_centers=2).weight.norm(dim=1)[4:-2].mean()
    local_rows = ((labels < 2) | (labels == 10)).nonzero()[:, 0].tensor_split(head.shard.world_size)[head.shard.rank]
    old_centers = head.weight.detach().clone().view(-1, 2, EMBEDDING_SIZE)
    head.imprint(embeddings[local_rows], labels[local_rows])
    new_centers = head.weight.view(-1, 2, EMBEDDING_SIZE)
    for class_index, (old, new) in enumerate(zip(old_centers, new_centers, strict=True), head.shard.start):
        mean = mean_norm * F.normalize(embeddings[labels == class_index].mean(0), dim=0)
        torch.testing.assert_close(new, mean.expand(2, -1) if class_index in (0, 1, 10) else old, rtol=1e-6, atol=0)


def test_imprint_sets_centers_to_mean_embedding():
    check_imprint()
    run_ranks(2, lambda: check_imprint(dist.group.WORLD))


def test_remap_classes_raises_if_mapping_differs_between_ranks():
    def run_rank():
        head = build_head(process_group=dist.group.WORLD)
        for mapping, message in (
            (MAPPING.roll(dist.get_rank()), "identical on all ranks"),
            (MAPPING[dist.get_rank() :], "shape"),
        ):
            with pytest.raises(ValueError, match=message):
                head.remap_classes(mapping, 13)

    run_ranks(2, run_rank)
