"""`RepFaceLoss` matches an independent implementation of its rule, and maintains its state between calls."""

import copy
import io
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import fastloss
from fastloss.ops.repface.args import TOP1_COSINE
from fastloss.ops.rng import AUXILIARY_CLASSES, RngState
from tests.heads import (
    ALL_BACKENDS,
    FUSED_BACKENDS,
    HALF_DTYPES,
    MARGINS,
    MINING,
    assert_close,
    assert_same_state,
    compute_relative_error,
    compute_results,
    copy_head,
    copy_state,
    make_batch,
    plant_repface_cases,
    spread_centers,
)
from tests.ops.repface.oracle import Oracle

NUM_SAMPLES = 12


def build_head(device, backend, num_classes=20, **options):
    options = {"num_samples": NUM_SAMPLES, "correction_start": 0, "protect_classes": False} | options
    return fastloss.RepFaceLoss(num_classes, 24, backend=backend, device=device, **options)


def make_indexed_batch(head, batch_size=14):
    embeddings, labels = make_batch(head, batch_size, wrong=0.4)
    return embeddings, labels, torch.randint(NUM_SAMPLES, (batch_size,), device=labels.device)


def compute_auxiliary_cosines(head, embeddings, labels):
    """Returns the cosines with random negative classes that the next call of `head` will draw."""
    cosines = F.normalize(embeddings.double()) @ F.normalize(head.weight.detach().double()).T
    valid_rows, num_classes = (labels >= 0).nonzero()[:, 0], head.num_classes
    draws, offsets = RngState(head.seed, head.calls).draw_integers(AUXILIARY_CLASSES, 2 * head.num_auxiliary).chunk(2)
    sample_rows = valid_rows[draws % len(valid_rows)]
    return cosines[sample_rows, (labels[sample_rows] + 1 + offsets % (num_classes - 1)) % num_classes].tolist()


def check_against_oracle(head, oracle, call_count, use_bank):
    """Compares `call_count` training calls with `oracle`, and returns the (kept, category) pairs that occurred."""
    observed_decisions = set()
    dataset_labels = torch.randint(head.num_classes, (NUM_SAMPLES,), device=head.weight.device)
    for _ in range(call_count):
        embeddings, labels, indices = make_indexed_batch(head)
        labels = torch.where(indices % 2 == 0, dataset_labels[indices], labels)  # odd samples get a new label each time
        labels[torch.rand(len(labels)) < 0.1] = -100
        plant_repface_cases(head, embeddings, labels, slice(-4, None))
        indices, progress = indices if use_bank else None, oracle.progress
        auxiliary_cosines = compute_auxiliary_cosines(head, embeddings, labels)
        actual = compute_results(head, embeddings, labels, indices=indices)
        inputs = [tensor.detach().double().requires_grad_() for tensor in (embeddings, head.weight)]
        loss, decisions = oracle(*inputs, labels, indices, auxiliary_cosines)
        kept, categories = head.stats.kept[labels >= 0].tolist(), head.stats.category[labels >= 0].tolist()
        assert list(zip(kept, categories, strict=True)) == decisions
        stats = [head.stats.as_dict()[name].item() for name in ("correcting", "progress", "noise_rate")]
        assert stats == pytest.approx([float(oracle.correcting), progress, oracle.estimate_noise_rate()], abs=1e-5)
        assert_close(actual, [loss, *torch.autograd.grad(loss, inputs)])
        observed_decisions |= set(decisions)
    assert head.share.item() == pytest.approx(oracle.top1_rate, abs=1e-6)  # `share` is the running top-1 rate
    torch.testing.assert_close(head.class_rates.cpu(), torch.tensor(oracle.class_rates))
    return observed_decisions


RULES = {
    "adaptive": {},
    "adaptive_no_bank": {},
    "adaptive_tau_mining": {"tau": 0.25, "mining": fastloss.MVSoftmax(), "scale": 12, "num_auxiliary": 37},
    "fixed": {"adaptive": False},
    "fixed_no_bank": {"adaptive": False, "num_auxiliary": 6},
}


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("rule", RULES)
def test_forward_matches_oracle_in_both_stages(backend, device, rule):
    use_bank, options = "no_bank" not in rule, copy.deepcopy(RULES[rule])
    head = build_head(device, backend, 5, correction_start=2, protect_classes=True, bank_slots=2, alpha=0.15, **options)
    oracle = Oracle(spread_centers(head))
    oracle.class_rates[1:] = head.class_rates[1:].fill_(0.9).tolist()  # only class 0 is still protected
    oracle.top1_rate = head.share.fill_(0.5).item()
    oracle.progress = head.progress.fill_(max(oracle.progress, 0.875)).item()  # high enough to relabel
    assert check_against_oracle(head, oracle, 6, use_bank) == {(False, 0), (True, 0), (True, 1), (True, 2)}
    if use_bank:
        suspects, expected = head.suspects(), oracle.find_suspects()
        assert list(zip(*(field.tolist() for field in suspects[:3]), strict=True)) == expected
        assert expected or rule == "adaptive"  # the only rule that needs support from other samples
        expected_scores = [oracle.bank[index][1] for index in suspects.indices.tolist()]
        assert suspects.score.tolist() == pytest.approx(expected_scores, abs=1e-5)
        records = head.suspects(-2)
        assert len(records.indices) == len(oracle.bank) == round(records.coverage * NUM_SAMPLES)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize(("adaptive", "threshold"), [(True, 0.08), (False, 0.24)])
def test_correction_starts_when_top1_rate_exceeds_threshold(backend, device, adaptive, threshold):
    head = build_head(device, backend, correction_start="auto", adaptive=adaptive)
    oracle = Oracle(head)
    for top1_rate, is_correcting in ((threshold - 1e-4, False), (threshold + 1e-4, True), (0, True)):
        oracle.top1_rate = head.share.fill_(top1_rate).item()
        check_against_oracle(head, oracle, 1, use_bank=True)
        assert oracle.correcting == is_correcting


@pytest.mark.parametrize("backend", ALL_BACKENDS)
def test_mining_skips_label_of_noisy_sample_at_zero_margin(backend, device):
    head = build_head(device, backend, margin=fastloss.ArcFace(0), reduction="none", tau=0, adaptive=False)
    spread_centers(head)
    labels = torch.arange(1, 17, device=device)
    embeddings = head.weight.detach()[labels - 1] + 0.8 * head.weight.detach()[labels]
    losses, stats = head(embeddings, labels), head.stats
    target, nearest, samples = stats.target_cosine, stats.nearest_cosine, torch.arange(16, device=device)
    cosines = F.normalize(embeddings) @ F.normalize(head.weight).T
    relabel_fraction = torch.sigmoid(10 * (nearest - target))
    nearest_logit = relabel_fraction * nearest + (1 - relabel_fraction) * (1.1 * nearest + 0.1)
    logits = torch.where(cosines > target[:, None], 1.1 * cosines + 0.1, cosines)
    logits[samples, labels], logits[samples, stats.nearest_class] = target, nearest_logit
    expected = (64 * logits).logsumexp(1) - 64 * ((1 - relabel_fraction) * target + relabel_fraction * nearest_logit)
    assert (stats.category == 2).all()
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@settings(max_examples=8)
@given(
    batch_size=st.sampled_from([1, 7, 18]),
    margin=st.sampled_from(list(MARGINS)),
    mining=st.sampled_from(list(MINING)),
    options=st.sampled_from(
        [{}, {"sub_centers": 2}, {"sample_rate": 0.2}, {"interclass_threshold": 0.5}, {"scale": 200}]
    ),
    reduction=st.sampled_from(["mean", "sum", "none"]),
    adaptive=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_forward_matches_reference_over_options(
    backend, device, batch_size, margin, mining, options, reduction, adaptive, seed
):
    torch.manual_seed(seed)
    rule_options = {"adaptive": adaptive, "margin": MARGINS[margin](), "mining": MINING[mining]()}
    head = build_head(device, backend, 70, correction_start=1, reduction=reduction, **rule_options, **options)
    reference = copy_head(head)
    for _ in range(2):
        embeddings, labels, indices = make_indexed_batch(head, batch_size)
        loss_weights = torch.randn(batch_size, device=device) if reduction == "none" else None
        actual = compute_results(head, embeddings, labels, loss_weights, indices=indices)
        assert_close(actual, compute_results(reference, embeddings.double(), labels, loss_weights, indices=indices))
        torch.testing.assert_close(head.stats.threshold, reference.stats.threshold, check_dtype=False)
    assert_same_state(copy_state(head), copy_state(reference), 1e-4)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, *HALF_DTYPES], ids=str)
def test_relabeling_is_accurate_when_nearest_class_dominates_softmax(backend, device, dtype):
    head = build_head(
        device, backend, 70, margin=fastloss.CosFace(0.9), compute_dtype=dtype, mining=None, adaptive=False
    )
    embeddings = head.weight.detach()[:8] + 0.001 * torch.randn(8, 24, device=device)
    labels = torch.arange(8, device=device) + 30
    expected = compute_results(copy_head(head), embeddings.double(), labels)
    dense = compute_results(copy_head(head, dtype=torch.float32), embeddings, labels)
    actual = compute_results(head, embeddings, labels)
    for actual_value, dense_value, expected_value in zip(actual, dense, expected, strict=True):
        half_tolerance = 2 * compute_relative_error(dense_value, expected_value) + torch.finfo(dtype).eps
        assert compute_relative_error(actual_value, expected_value) <= (
            1e-4 if dtype == torch.float32 else half_tolerance
        )
    assert (head.stats.category == 2).all()


def test_threshold_is_mean_negative_cosine_plus_alpha(device):
    head = build_head(device, "chunked", 3, num_auxiliary=4096)
    head.weight.data = torch.eye(3, 24, device=device)
    embeddings = torch.zeros(3, 24, device=device)
    embeddings[:, :3] = torch.tensor([[0.8, 0.6, 0], [1, 1, 1], [0, 0, 1]])
    head(embeddings, torch.tensor([0, -100, 2], device=device))
    assert head.stats.threshold.item() == pytest.approx(0.6 / 4 + 0.05, abs=0.015)


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize(
    ("options", "expected_found"),
    [
        ({}, [True, False, False]),
        ({"correction_start": None}, [False, False, False]),
        ({"adaptive": False}, [True, True, True]),
    ],
    ids=["correcting", "cleaning", "fixed"],
)
def test_sampling_adds_nearest_class_only_if_sample_could_be_relabeled(backend, device, options, expected_found):
    options = {"sample_rate": 0.001, "tau": 0.2, "scale": 4, "correction_start": 0, "protect_classes": False} | options
    head = fastloss.RepFaceLoss(300, 300, backend=backend, device=device, **options)
    head.seed.fill_(0)
    head.progress.fill_(1)
    head.averages[:, :, TOP1_COSINE] = torch.tensor([0.8, 1])  # so the search threshold is 0.24
    centers, labels = head.weight.data.copy_(torch.eye(300)), torch.arange(3, device=device)
    nearest_classes = torch.tensor([297, 298, 299], device=device)
    flipped, correct = centers[297], centers[1] + 0.5 * centers[298]
    outlier = centers[299] - centers[100:200].sum(0)  # its nearest cosine is 0.1
    gradient = compute_results(head, torch.stack([flipped, correct, outlier]), labels)[2]
    assert (head.stats.nearest_class == nearest_classes).tolist() == expected_found
    assert gradient[nearest_classes].any(1).tolist() == expected_found
    assert (head.stats.category == 2).tolist() == [expected_found[0], False, False]


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_load_state_dict_resumes_bitwise(backend, device):
    def build_stochastic_head():
        return build_head(device, backend, 100, correction_start=2, sample_rate=0.5, margin=fastloss.ElasticFace())

    head, buffer = build_stochastic_head(), io.BytesIO()
    batches = [make_indexed_batch(head, 5) for _ in range(3)]
    head(*batches[0][:2], indices=batches[0][2])
    torch.save(head.state_dict(), buffer)
    resumed_head = build_stochastic_head()
    resumed_head.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    for embeddings, labels, indices in batches[1:]:
        results = (compute_results(module, embeddings, labels, indices=indices) for module in (head, resumed_head))
        assert all(map(torch.equal, *results))
    assert_same_state(copy_state(resumed_head), copy_state(head))


def test_load_state_dict_with_only_weight_resets_state(device):
    head = build_head(device, "chunked", margin=fastloss.AdaFace())
    initial_state = copy_state(head)
    embeddings, labels, indices = make_indexed_batch(head)
    head(embeddings, labels, indices=indices)
    head.load_state_dict({"weight": initial_state["weight"]})
    assert_same_state(copy_state(head), initial_state)
    head(embeddings, labels, indices=indices)
    head.load_state_dict(fastloss.MarginSoftmaxLoss(20, 24).state_dict() | {"weight": initial_state["weight"]})
    assert_same_state(copy_state(head), initial_state)
    with pytest.raises(RuntimeError, match="Missing key"):
        head.load_state_dict({name: value for name, value in initial_state.items() if name != "bank_scores"})
    with pytest.raises(RuntimeError, match="size mismatch for bank_classes"):
        build_head(device, "chunked", num_samples=5, margin=fastloss.AdaFace()).load_state_dict(initial_state)


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("case", ["nan", "inf", "eval", "all_ignored", "empty"])
def test_forward_keeps_state_in_eval_or_for_invalid_batch(backend, device, case):
    head = build_head(device, backend, margin=fastloss.AdaFace(), mining=fastloss.CurricularFace())
    embeddings, labels, indices = make_indexed_batch(head, 4)
    initial_state = copy_state(head)
    if case in ("nan", "inf"):
        embeddings[1, 2] = float(case)
    selection = slice(0 if case == "empty" else None)
    labels = torch.full_like(labels, -100) if case == "all_ignored" else labels
    actual = compute_results(
        head.train(case != "eval"), embeddings[selection], labels[selection], indices=indices[selection]
    )
    assert actual[0].isfinite() == (case not in ("nan", "inf"))
    if case in ("all_ignored", "empty"):
        assert not any(tensor.any() for tensor in actual)
    assert_same_state(copy_state(head), initial_state)


def test_eval_matches_margin_softmax_loss(device):
    head = build_head(device, "chunked").eval()
    embeddings, labels, _ = make_indexed_batch(head)
    assert torch.equal(
        head(embeddings, labels), fastloss.margin_softmax_loss(embeddings, head.weight, labels, backend="chunked")
    )
    assert head.stats.kept.all() and head.stats.progress == 1


@pytest.mark.parametrize(("backend", "use_reentrant"), [("chunked", True), ("chunked", False), ("triton", False)])
def test_activation_checkpoint_updates_state_once(backend, device, use_reentrant):
    head = build_head(device, backend, 100, correction_start=1, sample_rate=0.3, margin=fastloss.AdaFace())
    reference = copy_head(head, backend, torch.float32)
    embeddings, labels, indices = make_indexed_batch(head, 4)
    views = [embeddings.requires_grad_(), (embeddings.detach() + torch.randn_like(embeddings)).requires_grad_()]
    sum(reference(view, labels, indices=indices) for view in views).backward()
    sum(
        checkpoint(lambda x: head(x, labels, indices=indices), view, use_reentrant=use_reentrant) for view in views
    ).backward()
    assert torch.equal(head.weight.grad, reference.weight.grad)
    assert_same_state(copy_state(head), copy_state(reference))


def test_state_keeps_dtype_and_buffers_exclude_bank():
    head = build_head("cpu", "chunked", margin=fastloss.AdaFace(), mining=fastloss.CurricularFace()).bfloat16()
    bf16_keys = {name for name, value in head.state_dict().items() if value.dtype == torch.bfloat16}
    assert bf16_keys == {"weight"}
    assert {name for name, buffer in head.named_buffers() if buffer.numel()} == {
        name for name in head.state_dict() if not name.startswith(("weight", "bank", "table"))
    }


def test_default_margin_and_mining_are_independent_between_heads():
    first_head, second_head = (build_head("cpu", "auto", adaptive=False) for _ in range(2))
    first_head.margin.m, first_head.mining.t = 0.1, 1.5
    assert (second_head.margin.m, second_head.mining.t, build_head("cpu", "auto").margin.m) == (0.5, 1.1, 0.5)


def test_suspects_raises_without_records():
    with pytest.raises(RuntimeError, match="num_samples"):
        build_head("cpu", "auto", num_samples=None).suspects()
    head = build_head("cpu", "auto")
    with pytest.raises(RuntimeError, match="correction has not begun"):
        head.suspects()
    head(*make_indexed_batch(head)[:2])
    with pytest.raises(RuntimeError, match="indices="):
        head.suspects()


def assert_matches_new_head(head, new_head, batch):
    """Checks that `head`, after a change, computes the same as `new_head`, which has never been called."""
    embeddings, labels, indices = batch
    new_head.load_state_dict(copy_state(head))
    actual, expected = (compute_results(module, embeddings, labels, indices=indices) for module in (head, new_head))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert_same_state(copy_state(head), copy_state(new_head))
    return actual


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        pytest.param("alpha", 0.9, {"correction_start": None}, id="alpha"),
        pytest.param("tau", 1.9, {}, id="tau"),
        pytest.param("adaptive", True, {}, id="adaptive"),
        pytest.param("correction_start", 0, {"correction_start": None}, id="correction_start"),
    ],
)
def test_option_change_takes_effect_in_next_call(backend, device, name, value, options):
    options = {"adaptive": False, "mining": None} | options
    head = spread_centers(build_head(device, backend, **options))
    batch = embeddings, labels, indices = make_indexed_batch(head)
    plant_repface_cases(head, embeddings, labels, slice(4))
    compute_results(head, embeddings, labels, indices=indices)  # fills the head's caches
    unchanged_loss = copy.deepcopy(head)(embeddings, labels, indices=indices)
    setattr(head, name, value)
    loss, *_ = assert_matches_new_head(head, build_head(device, backend, **options | {name: value}), batch)
    assert not torch.allclose(loss, unchanged_loss)


@pytest.mark.parametrize("backend", FUSED_BACKENDS)
def test_remap_classes_updates_chance_level_in_next_call(backend, device):
    """Correction starts above a top-1 rate of 0.04 + 0.8 / num_classes: 0.2 for 5 classes, and 0.06 for 40."""
    head = build_head(device, backend, 5, correction_start="auto")
    head.share.fill_(0.1)
    compute_results(head, *make_indexed_batch(head)[:2])
    assert not head.stats.correcting
    head.remap_classes(torch.arange(5), 40)
    assert_matches_new_head(head, build_head(device, backend, 40, correction_start="auto"), make_indexed_batch(head))
    assert head.stats.correcting


def test_warm_step_stays_within_python_call_budget():
    head = fastloss.RepFaceLoss(1000, 64, num_samples=1000, correction_start=0, backend="chunked")
    optimizer = fastloss.optim.SGD(head, 0.1, 0.9)
    embeddings, labels = torch.randn(32, 64, requires_grad=True), torch.randint(1000, (32,))
    package_directory, calls_per_file = Path(fastloss.__file__).parent, Counter()

    def run_step():
        head(embeddings, labels, indices=torch.arange(32)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def count_call(frame, event, _):
        if event == "call" and Path(frame.f_code.co_filename).is_relative_to(package_directory):
            calls_per_file[frame.f_code.co_filename] += 1

    for _ in range(3):
        run_step()
    previous_profiler = sys.getprofile()
    sys.setprofile(count_call)
    try:
        run_step()
    finally:
        sys.setprofile(previous_profiler)
    assert 0 < calls_per_file.total() <= 150, calls_per_file
    assert len(calls_per_file) <= 22, calls_per_file
