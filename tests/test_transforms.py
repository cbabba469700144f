"""`torch.func` transforms and forward-mode AD give the derivatives of ordinary autograd, or a clear error."""

import copy
import functools
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close

import fastloss
from fastloss.rules import AtMostOne, Requires, Rules
from tests.heads import assert_same_state, copy_state
from tests.ranks import run_ranks

NUM_CLASSES, EMBEDDING_SIZE, BATCH_SIZE = 7, 5, 4

STATELESS_HEADS = {
    "arcface": dict,
    "per_class": lambda: {
        "margin": fastloss.CosFace(torch.rand(NUM_CLASSES) / 2),
        "class_weights": 1 + torch.rand(NUM_CLASSES),
        "label_smoothing": 0.1,
    },
    "sub_centers": lambda: {"margin": fastloss.MagFace(), "sub_centers": 2, "mining": fastloss.MVSoftmax()},
    "learned_scale": lambda: {"scale": torch.nn.Parameter(torch.tensor(8.0)), "mining": fastloss.InterTopK(2)},
}
STATEFUL_HEADS = {
    "AdaFace": lambda: {"margin": fastloss.AdaFace()},
    "ElasticFace": lambda: {"margin": fastloss.ElasticFace()},
    "CurricularFace": lambda: {"mining": fastloss.CurricularFace()},
    "sample_rate": lambda: {"sample_rate": 0.5},
    "RepFaceLoss": lambda: {"num_samples": 9},
}


def make_head(name="arcface", device="cpu", **options):
    head_type = fastloss.RepFaceLoss if name == "RepFaceLoss" else fastloss.MarginSoftmaxLoss
    options = {"scale": 8} | (STATELESS_HEADS | STATEFUL_HEADS)[name]() | options
    head = head_type(NUM_CLASSES, EMBEDDING_SIZE, device=device, dtype=torch.float64, **options)
    torch.nn.init.normal_(head.weight)
    return head


def make_batch(*shape, device="cpu"):
    embeddings = torch.randn(*shape, BATCH_SIZE, EMBEDDING_SIZE, dtype=torch.float64, device=device)
    labels = torch.randint(NUM_CLASSES, (*shape, BATCH_SIZE), device=device)
    labels[..., 0] = -100
    return embeddings, labels


def check_derivatives(compute_loss, compute_reference, point):
    """`compute_loss` is first called inside a transform. `compute_reference` is twice differentiable by autograd."""
    actual_hessian = func.hessian(compute_loss)(point)
    assert_close(actual_hessian, torch.autograd.functional.hessian(compute_reference, point))
    gradient, tangent = torch.autograd.functional.jacobian(compute_loss, point), torch.randn_like(point)
    for transform in (func.grad, func.jacrev, func.jacfwd):
        assert_close(transform(compute_loss)(point), gradient)
    with forward_ad.dual_level():
        actual = tuple(forward_ad.unpack_dual(compute_loss(forward_ad.make_dual(point, tangent))))
    assert_close(actual, (compute_loss(point), (gradient * tangent).sum()))


def check_vmap(function, *arguments):
    """Compares `vmap` with a loop, over each argument separately and then over all of them."""
    for in_dims in [*torch.eye(len(arguments)).bool().tolist(), [True] * len(arguments)]:
        inputs = [values if batched else values[0] for values, batched in zip(arguments, in_dims, strict=True)]
        actual = func.vmap(function, tuple(0 if batched else None for batched in in_dims))(*inputs)
        for index in range(len(actual)):
            slices = [values[index if batched else 0] for values, batched in zip(arguments, in_dims, strict=True)]
            assert_close(actual[index], function(*slices))


@pytest.mark.parametrize("name", STATELESS_HEADS | STATEFUL_HEADS)
def test_head_derivatives_match_autograd(name, device):
    head, (embeddings, labels) = make_head(name, device).train(name in STATELESS_HEADS), make_batch(device=device)
    reference, initial_state = copy.deepcopy(head), copy_state(head)
    reference.backend = "reference"

    def compute_loss(module, weight):
        return func.functional_call(module, {"weight": weight}, (embeddings, labels))

    check_derivatives(*(functools.partial(compute_loss, module) for module in (head, reference)), head.weight.detach())
    check_derivatives(lambda x: head(x, labels), lambda x: reference(x, labels), embeddings)
    assert_same_state(copy_state(head), initial_state)


@pytest.mark.parametrize("name", STATELESS_HEADS | STATEFUL_HEADS)
def test_head_vmap_matches_loop(name, device):
    head, batches = make_head(name, device).train(name in STATELESS_HEADS), make_batch(3, device=device)
    weights = torch.randn(3, *head.weight.shape, dtype=torch.float64, device=device)

    def compute_loss(weight, embeddings, labels):
        return func.functional_call(head, {"weight": weight}, (embeddings, labels))

    check_vmap(compute_loss, weights, *batches)
    check_vmap(func.grad(compute_loss), weights, *batches)


@pytest.mark.parametrize("name", ["per_class", "learned_scale", "AdaFace", "RepFaceLoss"])
def test_vmap_over_stacked_heads_with_meta_base(name):
    heads, batch = [make_head(name).eval() for _ in range(3)], make_batch()
    base = copy.deepcopy(heads[0]).to("meta")
    actual = func.vmap(lambda state: func.functional_call(base, state, batch))(func.stack_module_state(heads))
    assert_close(actual, torch.stack([head(*batch) for head in heads]))
    assert pickle.loads(pickle.dumps(base)).weight.is_meta


def test_functional_with_weights_and_tensor_scale(device):
    embeddings, labels = make_batch(3, device=device)
    weight, scales = make_head(device=device).weight.detach(), 4 + torch.rand(3, dtype=torch.float64)
    label_pairs = torch.stack([labels, labels.flip(1)], 2)
    label_weights = torch.rand(label_pairs.shape, dtype=torch.float64, device=device)

    def compute_loss(scale, x=embeddings[0], y=label_pairs[0], mixup_weights=label_weights[0], **options):
        options |= {"scale": scale, "label_weights": mixup_weights, "sample_weights": mixup_weights[:, 0]}
        return fastloss.margin_softmax_loss(x, weight, y, **options)

    check_derivatives(compute_loss, functools.partial(compute_loss, backend="reference"), scales[0])
    check_vmap(compute_loss, scales, embeddings, label_pairs, label_weights)


@pytest.mark.parametrize("options", [{"sample_rate": 0.5}, {"margin": fastloss.ElasticFace()}], ids=str)
def test_functional_draws_random_numbers_under_transform(options):
    (embeddings, labels), weight = make_batch(3), make_head().weight.detach()

    def compute_loss(x, y):
        torch.manual_seed(0)
        return fastloss.margin_softmax_loss(x, weight, y, **options)

    actual = func.vmap(func.grad(compute_loss), randomness="same")(embeddings, labels)
    for gradient, x, y in zip(actual, embeddings, labels, strict=True):
        assert_close(gradient, torch.autograd.functional.jacobian(functools.partial(compute_loss, y=y), x))


@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("name", ["sub_centers", "RepFaceLoss"])
def test_predict_under_transforms(name, k, device):
    head, embeddings = make_head(name, device), make_batch(3, device=device)[0]
    expected = head.predict(embeddings.flatten(0, 1), k)
    actual = func.vmap(head.predict)(embeddings, k=k)
    assert_close([values.flatten(0, 1) for values in actual], expected)
    assert_close(
        func.grad(lambda x: (x.sum(), head.predict(x, k)), has_aux=True)(embeddings.flatten(0, 1))[1], expected
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_forward_mode_matches_autograd_at_cosine_of_one(dtype):
    centers, labels = torch.eye(3, dtype=dtype), torch.tensor([0, 1, 0])

    def compute_loss(embeddings):
        return fastloss.margin_softmax_loss(embeddings, centers, labels, scale=4)

    assert_close(func.jacfwd(compute_loss)(centers), torch.autograd.functional.jacobian(compute_loss, centers))


def test_stats_hold_plain_tensors_after_transform():
    head, (embeddings, labels) = make_head(), make_batch(3)
    func.grad(head)(embeddings[0], labels[0])
    func.vmap(func.grad(head))(embeddings, labels)
    actual = pickle.loads(pickle.dumps(head)).stats.target_cosine
    head(embeddings[0], labels[0])
    assert_close(actual, head.stats.target_cosine)


def test_transform_bypasses_fused_optimizer():
    head, batch = make_head(), make_batch()
    (expected,) = torch.autograd.grad(head(*batch), head.weight)
    _optimizer = fastloss.optim.SGD(head, 0.1)
    compute_gradient = func.grad(lambda parameters: func.functional_call(head, parameters, batch))
    assert_close(compute_gradient(dict(head.named_parameters()))["weight"], expected)
    assert head.weight.grad is None


@pytest.mark.parametrize("name", STATEFUL_HEADS)
def test_stateful_forward_raises_under_functorch_and_supports_dual_tensors(name):
    head, (embeddings, labels) = make_head(name), make_batch()
    expected_head, tangent = copy.deepcopy(head), torch.randn_like(embeddings)
    with pytest.raises(RuntimeError, match=f"running state for {name}.*eval"):
        func.grad(head)(embeddings, labels)
    with forward_ad.dual_level():
        actual = forward_ad.unpack_dual(head(forward_ad.make_dual(embeddings, tangent), labels)).tangent
    (gradient,) = torch.autograd.grad(expected_head(embeddings.requires_grad_(), labels), embeddings)
    assert_close(actual, (gradient * tangent).sum())
    assert_close(head.state_dict(), expected_head.state_dict())


def test_transform_raises_for_unsupported_backend_or_margin():
    head, (embeddings, labels) = make_head(backend="chunked"), make_batch(3)
    calls = [
        lambda x: head(x, labels[0]),
        head.predict,
        lambda x: fastloss.margin_softmax_loss(x, head.weight, labels[0], backend="chunked"),
        lambda x: fastloss.ordinal_loss(x, labels[0] * 0, backend="native"),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"backend='\w+' cannot run under a torch\.func transform"):
            func.vmap(call)(embeddings)
    with pytest.raises(RuntimeError, match="running state for AdaFace"):
        func.grad(fastloss.margin_softmax_loss)(embeddings[0], head.weight, labels[0], margin=fastloss.AdaFace())


@pytest.mark.parametrize("make_criterion", [make_head, fastloss.OrdinalLoss])
def test_transform_raises_for_label_out_of_range(make_criterion):
    embeddings, labels = make_batch(3)
    labels = labels % 2
    labels[2, 1] = 99
    with pytest.raises(ValueError, match=r"labels\[1\] is 99"):
        func.grad(make_criterion())(embeddings[2], labels[2])
    with pytest.raises(ValueError, match="labels must be"):
        func.vmap(func.grad(make_criterion()))(embeddings, labels)


def test_transform_in_distributed_job():
    def run_rank():
        head, batch = make_head(), make_batch()
        wrapped = torch.nn.parallel.DistributedDataParallel(head)
        expected = torch.autograd.functional.jacobian(lambda x: wrapped(x, batch[1]), batch[0])
        compute_loss = lambda x, weight: func.functional_call(head, {"weight": weight}, (x, batch[1]))  # noqa: E731
        assert_close(func.grad(compute_loss, (0, 1))(batch[0], head.weight.detach())[0], expected)
        with pytest.raises(RuntimeError, match=r"process_group cannot run under a torch\.func"):
            func.grad(make_head(process_group=dist.group.WORLD))(*batch)

    run_ranks(2, run_rank)


def make_logit_loss(name, device, backend):
    """Returns a loss module, and three batches of targets for logits [BATCH_SIZE, EMBEDDING_SIZE]."""
    weights = torch.linspace(1, 2, EMBEDDING_SIZE, device=device)
    if name == "lcp":
        rules = Rules(EMBEDDING_SIZE, [AtMostOne([0, 1, 4]), Requires(2, [3, 4])])
        targets = torch.randint(2, (3, BATCH_SIZE, EMBEDDING_SIZE), device=device).double()
        return fastloss.LCPLoss(rules, pos_weight=weights, focal_gamma=2, backend=backend), targets
    module_type = fastloss.CornLoss if name == "corn" else fastloss.OrdinalLoss
    labels = torch.randint(EMBEDDING_SIZE + 1, (3, BATCH_SIZE), device=device)
    return module_type(task_weights=weights, backend=backend), labels


@pytest.mark.parametrize("name", ["ordinal", "corn", "lcp"])
def test_logit_loss_under_transforms(name, device):
    (criterion, targets), reference = (
        make_logit_loss(name, device, "auto"),
        make_logit_loss(name, device, "reference")[0],
    )
    logits = make_batch(3, device=device)[0]
    check_derivatives(lambda z: criterion(z, targets[0]), lambda z: reference(z, targets[0]), logits[0])
    check_vmap(criterion, logits, targets)
    check_vmap(func.grad(criterion), logits, targets)


@pytest.mark.parametrize("conditional", [False, True])
def test_ordinal_predictions_under_vmap(conditional):
    for function in (fastloss.ordinal.predict, fastloss.ordinal.probabilities):
        check_vmap(functools.partial(function, conditional=conditional), make_batch(3)[0])


@pytest.mark.parametrize("make_criterion", [make_head, fastloss.OrdinalLoss])
def test_transform_inside_compile(make_criterion):
    compute_gradients, (embeddings, labels) = func.vmap(func.grad(make_criterion())), make_batch(3)
    actual = torch.compile(compute_gradients, backend="aot_eager", fullgraph=True)(embeddings, labels % 2)
    assert_close(actual, compute_gradients(embeddings, labels % 2))
