"""`remap_classes`, `imprint` and loading with `class_mapping` update optimizer state and gradients, or raise."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist

import fastloss
from fastloss import checkpoint
from tests.ranks import run_ranks

NUM_CLASSES, EMBEDDING_SIZE = 6, 8
PERMUTATION = torch.tensor([2, 0, 5, 1, 3, 4])
IDENTITY = torch.arange(NUM_CLASSES)


class IterateAveragingSGD(torch.optim.Optimizer):
    """Keeps a copy of the weight under a name that fastloss does not know."""

    def __init__(self, parameters, lr=1e-6):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            iterate = self.state[parameter].setdefault("iterate", parameter.detach().clone())
            parameter.lerp_(iterate.sub_(parameter.grad, alpha=self.param_groups[0]["lr"]), 0.5)


class LookaheadWrapper:
    """Is not an `Optimizer`, and has state of its own beside the wrapped optimizer's."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups, self.zero_grad = optimizer, optimizer.param_groups, optimizer.zero_grad
        self.state = {weight: {"slow": weight.detach().clone()} for weight in self.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self):
        self.optimizer.step()
        for weight, state in self.state.items():
            weight.copy_(state["slow"].lerp_(weight, 0.5))


class MasterWeightWrapper:
    """Steps a copy of the weight, which is in none of its parameter groups."""

    def __init__(self, head):
        self.weight, self.master = head.weight, head.weight.detach().clone().requires_grad_()
        self.optimizer = torch.optim.SGD([self.master], lr=1e-6)
        self.param_groups, self.zero_grad = self.optimizer.param_groups, head.zero_grad

    @torch.no_grad()
    def step(self):
        self.master.grad = self.weight.grad
        self.optimizer.step()
        self.weight.copy_(self.master)


def make_sgd(head, lr=1e-6):
    return torch.optim.SGD(head.parameters(), lr, momentum=0.9)


OPTIMIZERS = {
    **{
        name: lambda head, name=name: getattr(torch.optim, name)(head.parameters(), lr=1e-3)
        for name in ("Adadelta", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop")
    },
    "SGD": lambda head: make_sgd(head, 1e-4),
    "Adagrad": lambda head: torch.optim.Adagrad(head.parameters(), initial_accumulator_value=0.25),
    "fused": lambda head: fastloss.optim.AdamW(head, 1e-3),
    "iterate_averaging": lambda head: IterateAveragingSGD(head.parameters()),
    "timm_lookahead": lambda head: pytest.importorskip("timm.optim").Lookahead(make_sgd(head), k=2),
    "wrapper": lambda head: LookaheadWrapper(make_sgd(head)),
}
OPTIMIZERS_WITH_WEIGHT_COPY = ["iterate_averaging", "timm_lookahead", "wrapper"]
UNSUPPORTED_OPTIMIZERS = {
    "Adafactor": lambda head: torch.optim.Adafactor(head.parameters()),
    "LBFGS": lambda head: torch.optim.LBFGS([torch.zeros(2).double().requires_grad_(), head.weight], 1e-3, max_iter=2),
    "master_weights": MasterWeightWrapper,
}


def make_head(num_classes=NUM_CLASSES, **options):
    head = fastloss.MarginSoftmaxLoss(num_classes, EMBEDDING_SIZE, scale=8, dtype=torch.float64, **options)
    shape = num_classes, head.sub_centers, EMBEDDING_SIZE
    centers = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    head.weight.data.copy_(centers[head.shard.start : head.shard.stop].flatten(0, 1))
    return head


def compute_loss(head, labels=IDENTITY):
    embeddings = torch.randn(NUM_CLASSES, EMBEDDING_SIZE, generator=torch.Generator().manual_seed(1)).double()
    return head(embeddings, labels)


def run_steps(head, optimizer, labels=IDENTITY, step_count=4):
    def compute_gradient():
        optimizer.zero_grad()
        (loss := compute_loss(head, labels)).backward()
        return loss

    for _ in range(step_count):
        compute_gradient()
        optimizer.step(compute_gradient) if isinstance(optimizer, torch.optim.LBFGS) else optimizer.step()


def make_trained_head(make_optimizer, step_count=4, **options):
    head = make_head(**options)
    run_steps(head, optimizer := make_optimizer(head), step_count=step_count)
    return head, optimizer


def check_permutation(name, pass_optimizer, step_count=4, **options):
    head, optimizer = make_trained_head(OPTIMIZERS[name], step_count, **options)
    expected_head, _ = make_trained_head(OPTIMIZERS[name], step_count + 4, **options)
    head.remap_classes(PERMUTATION, NUM_CLASSES, [optimizer] if pass_optimizer else [])
    run_steps(head, optimizer, PERMUTATION)
    head.remap_classes(PERMUTATION.argsort(), NUM_CLASSES)
    torch.testing.assert_close(head.weight, expected_head.weight, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_remap_classes_permutation_does_not_change_training(name):
    check_permutation(name, pass_optimizer=True)
    check_permutation(name, pass_optimizer=False)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "fused"])
def test_remap_classes_with_omitted_optimizer_before_first_step(name):
    check_permutation(name, pass_optimizer=False, step_count=0)


def test_remap_classes_finds_omitted_optimizer_after_gc_freeze():
    head, optimizer = make_trained_head(make_sgd)
    gc.freeze()
    try:
        head.remap_classes(IDENTITY, NUM_CLASSES + 1)
        assert gc.get_freeze_count() > 0
    finally:
        gc.unfreeze()
    assert optimizer.state[head.weight]["momentum_buffer"].shape == head.weight.shape


def test_remap_classes_with_omitted_optimizers_on_sharded_head():
    def run_rank():
        check_permutation("AdamW", pass_optimizer=False, process_group=dist.group.WORLD)
        head, optimizer = make_trained_head(make_sgd, process_group=dist.group.WORLD)
        expected_norm = torch.nn.utils.get_total_norm([head.weight.grad])
        head.remap_classes(PERMUTATION, NUM_CLASSES)
        torch.testing.assert_close(torch.nn.utils.get_total_norm([head.weight.grad]), expected_norm)
        run_steps(head, second_optimizer := make_sgd(head))
        with pytest.raises(ValueError, match="pass all of them"):
            head.remap_classes(PERMUTATION, NUM_CLASSES)
        if dist.get_rank() == 0:
            head.zero_grad()
        with pytest.raises(ValueError, match="grad is None"):
            head.remap_classes(PERMUTATION, NUM_CLASSES, [optimizer, second_optimizer])

    run_ranks(2, run_rank)


@pytest.mark.parametrize("name", OPTIMIZERS_WITH_WEIGHT_COPY)
def test_remap_classes_keeps_new_center_with_weight_copy_in_state(name):
    head, optimizer = make_trained_head(OPTIMIZERS[name], sub_centers=2)
    head.remap_classes(IDENTITY, NUM_CLASSES + 1, optimizer)
    expected = head.weight.detach()[-2:].norm(dim=1)
    run_steps(head, optimizer)
    torch.testing.assert_close(head.weight.detach()[-2:].norm(dim=1), expected, rtol=0.1, atol=0)


@pytest.mark.parametrize(
    "make_optimizer", [*(OPTIMIZERS[name] for name in OPTIMIZERS_WITH_WEIGHT_COPY), MasterWeightWrapper]
)
def test_imprint_persists_with_weight_copy_in_state(make_optimizer):
    head, optimizer = make_trained_head(make_optimizer)
    head.imprint(-head.weight.detach()[:2], torch.arange(2))
    expected = head.weight.detach().clone()
    run_steps(head, optimizer)
    torch.testing.assert_close(head.weight.detach(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("via_checkpoint", [False, True])
@pytest.mark.parametrize(("name", "key"), [("ASGD", "ax"), ("iterate_averaging", "iterate"), ("Adagrad", "sum")])
def test_remap_classes_initializes_state_of_new_class(name, key, via_checkpoint, tmp_path):
    head, optimizer = make_trained_head(OPTIMIZERS[name])
    old_state = optimizer.state[head.weight][key].clone()
    if via_checkpoint:
        checkpoint.save(tmp_path, head, optimizer)
        optimizer = OPTIMIZERS[name](head := make_head(NUM_CLASSES + 1))
        checkpoint.load(tmp_path, head, optimizer, class_mapping=PERMUTATION)
    else:
        head.remap_classes(PERMUTATION, NUM_CLASSES + 1)
    state, center = optimizer.state[head.weight][key], head.weight.detach()[-1]
    assert torch.equal(state[PERMUTATION], old_state)
    assert torch.equal(state[-1], torch.full_like(center, 0.25) if key == "sum" else center)


@pytest.mark.parametrize("name", UNSUPPORTED_OPTIMIZERS)
def test_remap_classes_or_next_step_raises_for_unsupported_state(name):
    head, optimizer = make_trained_head(UNSUPPORTED_OPTIMIZERS[name])
    initial_values = copy.deepcopy((head.state_dict(), head.weight.grad))
    with pytest.raises(ValueError, match="cannot be remapped"):
        head.remap_classes(PERMUTATION, NUM_CLASSES, optimizer)
    torch.testing.assert_close((head.state_dict(), head.weight.grad), initial_values, rtol=0, atol=0)
    head.remap_classes(PERMUTATION, NUM_CLASSES)
    with pytest.raises(RuntimeError, match="old class indices"):
        run_steps(head, optimizer)
    run_steps(head, UNSUPPORTED_OPTIMIZERS[name](head))


@pytest.mark.parametrize(
    "value",
    [torch.ones(EMBEDDING_SIZE), [torch.eye(EMBEDDING_SIZE)], torch.ones(EMBEDDING_SIZE, EMBEDDING_SIZE).byte()],
    ids=["vector_for_square_weight", "nested", "quantized"],
)
def test_remap_classes_raises_for_state_without_class_rows(value):
    head, optimizer = make_trained_head(make_sgd, num_classes=EMBEDDING_SIZE)
    optimizer.state[head.weight]["factor"] = value
    with pytest.raises(ValueError, match="'factor' does not have one row per class"):
        head.remap_classes(torch.arange(EMBEDDING_SIZE).flip(0), EMBEDDING_SIZE, optimizer)


def test_remap_classes_permutes_but_does_not_initialize_unknown_state():
    head, optimizer = make_trained_head(make_sgd)
    optimizer.state[head.weight]["gain"] = gain = 100 + torch.rand_like(head.weight)
    head.remap_classes(PERMUTATION, NUM_CLASSES, optimizer)
    assert torch.equal(optimizer.state[head.weight]["gain"][PERMUTATION], gain)
    mapping_with_new_class = PERMUTATION.masked_fill(PERMUTATION == 0, -1)
    with pytest.raises(ValueError, match="'gain' has no known initial value"):
        head.remap_classes(mapping_with_new_class, NUM_CLASSES, optimizer)
    head.remap_classes(mapping_with_new_class, NUM_CLASSES)
    with pytest.raises(ValueError, match="before an earlier remap"):
        head.remap_classes(PERMUTATION, NUM_CLASSES, optimizer)
    optimizer.state.clear()
    run_steps(head, optimizer)


def test_mapped_load_raises_for_factored_state(tmp_path):
    checkpoint.save(tmp_path, *make_trained_head(UNSUPPORTED_OPTIMIZERS["Adafactor"]))
    head = make_head(NUM_CLASSES + 1)
    with pytest.raises(checkpoint.CheckpointError, match="does not have one row per class"):
        checkpoint.load(tmp_path, head, UNSUPPORTED_OPTIMIZERS["Adafactor"](head), class_mapping=PERMUTATION)
    assert torch.equal(head.weight, make_head(NUM_CLASSES + 1).weight)


def test_mapped_load_keeps_settings_of_new_class(tmp_path):
    old_values, new_values = torch.arange(NUM_CLASSES) / 16, torch.full((NUM_CLASSES + 1,), 0.75)
    checkpoint.save(tmp_path, make_head(margin=fastloss.ArcFace(old_values), class_weights=old_values))
    head = make_head(NUM_CLASSES + 1, margin=fastloss.ArcFace(new_values), class_weights=new_values)
    checkpoint.load(tmp_path, head, class_mapping=IDENTITY + 1)
    assert head.margin.m.tolist() == head.class_weights.tolist() == [0.75, *old_values.tolist()]


def test_mapped_load_raises_for_per_class_parameter_of_custom_margin(tmp_path):
    head = make_head(margin=fastloss.Margin())
    head.margin.offsets = torch.nn.Parameter(torch.rand(NUM_CLASSES))
    checkpoint.save(tmp_path, head)
    with pytest.raises(checkpoint.CheckpointError, match=r"margin\.offsets has a value for each class"):
        checkpoint.load(tmp_path, head, class_mapping=PERMUTATION)


@pytest.mark.parametrize("name", ["SGD", "fused"])
def test_remap_classes_preserves_accumulated_gradient(name):
    def accumulate_and_step(mapping):
        head, optimizer = make_trained_head(OPTIMIZERS[name], sub_centers=2)
        optimizer.zero_grad()
        compute_loss(head).backward()
        if mapping is not IDENTITY:
            head.remap_classes(mapping, NUM_CLASSES)
        compute_loss(head, mapping.flip(0)).backward()
        optimizer.step()
        return head.weight.detach().view(NUM_CLASSES, -1)[mapping]

    torch.testing.assert_close(accumulate_and_step(PERMUTATION), accumulate_and_step(IDENTITY), rtol=0, atol=1e-12)


def test_remap_classes_averages_gradient_of_merged_classes():
    compute_loss(head := make_head()).backward()
    old_gradient = head.weight.grad.clone()
    head.remap_classes([0, 0, -1, 1, 2, 3], 5)
    torch.testing.assert_close(
        head.weight.grad, torch.cat([old_gradient[:2].mean(0, keepdim=True), old_gradient[3:], 0 * old_gradient[:1]])
    )


def test_remap_classes_raises_for_stale_lazy_gradient_before_any_change():
    head, optimizer = make_trained_head(OPTIMIZERS["fused"])
    optimizer.zero_grad()
    compute_loss(head).backward()
    head.imprint(torch.ones(1, EMBEDDING_SIZE), torch.tensor([0]))
    expected = head.weight.detach().clone()
    with pytest.raises(RuntimeError, match="changed in place"):
        head.remap_classes(PERMUTATION, NUM_CLASSES)
    assert torch.equal(head.weight, expected)


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("name", ["SGD", "fused"])
def test_backward_raises_for_loss_from_before_remap(name, backend):
    head, _optimizer = make_trained_head(OPTIMIZERS[name], backend=backend)
    loss = compute_loss(head)
    head.remap_classes(PERMUTATION, NUM_CLASSES)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()
