"""Third-party and manual loaders. The running state is either loaded together with its weight, or reset."""

import inspect
from pathlib import Path

import pytest
import torch
from accelerate import init_empty_weights, load_checkpoint_and_dispatch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from transformers import PretrainedConfig, PreTrainedModel

import fastloss
from tests.integrations.stateful_head import (
    EMBEDDING_SIZE,
    NUM_CLASSES,
    assert_heads_equal,
    assert_state_is_reset,
    build_head,
    make_data,
    train_head,
)


class Config(PretrainedConfig):
    model_type = "embedder"


def define_model(build_module, initializes_head=True):
    class Model(PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.backbone, self.head = nn.Linear(EMBEDDING_SIZE, EMBEDDING_SIZE), build_module()
            self.post_init()

        def _init_weights(self, module):
            if initializes_head and isinstance(module, fastloss.MarginSoftmaxLoss):
                module.reset_parameters()

    return Model


@pytest.mark.parametrize("initializes_head", [True, False])
def test_from_pretrained_restores_running_state(tmp_path, initializes_head):
    model_type = define_model(build_head, initializes_head)
    model = model_type(Config())
    train_head(model.head)
    model.save_pretrained(tmp_path)
    bf16_head = model_type.from_pretrained(tmp_path, dtype=torch.bfloat16).head
    torch.testing.assert_close(bf16_head.named_state(), model.head.named_state(), rtol=0, atol=0)
    assert_heads_equal(model_type.from_pretrained(tmp_path).head, model.head)


@pytest.mark.parametrize("initializes_head", [True, False])
def test_from_pretrained_resets_state_for_margin_softmax_checkpoint(tmp_path, initializes_head):
    model = define_model(lambda: fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE))(Config())
    model.save_pretrained(tmp_path)
    head = define_model(build_head, initializes_head).from_pretrained(tmp_path).head
    assert torch.equal(head.weight, model.head.weight)
    assert_state_is_reset(head)


@pytest.mark.parametrize(
    "build_saved_head", [nn.Identity, lambda: train_head(build_head(NUM_CLASSES + 1))], ids=["missing", "resized"]
)
def test_from_pretrained_initializes_missing_or_resized_head(tmp_path, build_saved_head):
    define_model(build_saved_head)(Config()).save_pretrained(tmp_path)
    head = define_model(build_head).from_pretrained(tmp_path, ignore_mismatched_sizes=True).head
    assert_state_is_reset(head)
    assert 0.005 < head.weight.std() < 0.02
    assert head.train()(*make_data()).isfinite()
    with pytest.raises(RuntimeError, match="reset_parameters"):
        define_model(build_head, initializes_head=False).from_pretrained(tmp_path, ignore_mismatched_sizes=True).head(
            *make_data()
        )


@pytest.mark.parametrize("include_buffers", [False, True])
def test_accelerate_dispatch_restores_running_state(tmp_path, include_buffers):
    model = nn.ModuleDict({"head": train_head(build_head())})
    torch.save(model.state_dict(), tmp_path / "model.bin")
    with init_empty_weights(include_buffers=include_buffers):
        loaded = nn.ModuleDict({"head": build_head()})
    loaded = load_checkpoint_and_dispatch(loaded, str(tmp_path / "model.bin"), device_map={"": "cpu"})
    assert_heads_equal(loaded["head"], model["head"])


def test_setattr_of_each_tensor_restores_running_state():
    head = train_head(build_head())
    with torch.device("meta"):
        loaded = build_head()
    for key, value in head.state_dict().items():
        path, _, name = key.rpartition(".")
        setattr(loaded.get_submodule(path), name, nn.Parameter(value.clone()) if key == "weight" else value.clone())
    assert_heads_equal(loaded, head)


def test_load_state_dict_assigns_only_weight_to_meta_head():
    head = build_head(device="meta")
    head.load_state_dict({"weight": torch.randn(NUM_CLASSES, EMBEDDING_SIZE)}, assign=True)
    assert_state_is_reset(head)


def test_set_model_state_dict_on_compiled_model():
    model, loaded = nn.ModuleDict({"head": train_head(build_head())}), nn.ModuleDict({"head": build_head()})
    set_model_state_dict(torch.compile(loaded), get_model_state_dict(torch.compile(model)))
    assert_heads_equal(loaded["head"], model["head"])


def test_forward_with_uninitialized_weight_raises():
    head = build_head(device="meta").to_empty(device="cpu")
    with pytest.raises(RuntimeError, match="reset_parameters"):
        head(*make_data())
    nn.init.normal_(head.weight)
    assert head(*make_data()).isfinite()


@pytest.mark.parametrize(
    ("name", "make_options"),
    [
        ("margin.m", lambda: {"margin": fastloss.ArcFace(torch.full((NUM_CLASSES,), 0.3))}),
        ("class_weights", lambda: {"class_weights": torch.ones(NUM_CLASSES)}),
        ("scale", lambda: {"scale": nn.Parameter(torch.tensor(30.0))}),
    ],
    ids=["margin", "class_weights", "scale"],
)
def test_forward_with_meta_device_option_raises_until_loaded(name, make_options):
    reference, batch = fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE, **make_options()), make_data()
    with torch.device("meta"):
        head = fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE, **make_options())
    head.to_empty(device="cpu").reset_parameters()
    with pytest.raises(RuntimeError, match=f"head.{name} has no values"):
        head(*batch)
    head.load_state_dict(reference.state_dict())
    assert head(*batch) == reference(*batch)


def test_load_state_dict_without_weight_resets_state_unless_empty():
    head, other = train_head(build_head()), train_head(build_head(), 5)
    initial_state = {key: value.clone() for key, value in head.state_dict().items()}
    head.load_state_dict({}, strict=False)
    torch.testing.assert_close(head.state_dict(), initial_state, rtol=0, atol=0)
    head.load_state_dict({key: value for key, value in other.state_dict().items() if key != "weight"}, strict=False)
    assert torch.equal(head.weight, initial_state["weight"])
    assert_state_is_reset(head)


@pytest.mark.parametrize("truncated_keys", [["weight"], ["weight", "class_rates"]], ids="+".join)
def test_load_state_dict_with_truncated_classes_resets_state(truncated_keys):
    state, head = train_head(build_head()).state_dict(), build_head(7)
    head.load_state_dict(state | {key: state[key][:7] for key in truncated_keys})
    assert torch.equal(head.weight, state["weight"][:7])
    assert_state_is_reset(head)


def test_load_state_dict_with_partial_bank_resets_bank():
    state, head = train_head(build_head()).state_dict(), train_head(build_head())
    head.load_state_dict({key: value for key, value in state.items() if key != "bank_doubts"}, strict=False)
    with pytest.raises(RuntimeError, match="nothing recorded"):
        head.suspects()


def test_forward_with_wrong_weight_shape_raises():
    head = build_head()
    head(*make_data())
    head.weight = nn.Parameter(torch.randn(NUM_CLASSES + 1, EMBEDDING_SIZE))
    with pytest.raises(ValueError, match=r"must have shape \[10, 16\], got \[11, 16\]"):
        head(*make_data())


def test_getmembers_works_before_first_call():
    assert "weight" in dict(inspect.getmembers(build_head()))


HEAD_BUILDERS_0_1_0 = {
    "margin_softmax": lambda: fastloss.MarginSoftmaxLoss(
        6, 4, margin=fastloss.AdaFace(), mining=fastloss.CurricularFace(), sub_centers=2
    ),
    "repface": lambda: fastloss.RepFaceLoss(6, 4, num_samples=12, correction_start=2),
}


@pytest.mark.parametrize("name", HEAD_BUILDERS_0_1_0)
def test_load_state_dict_from_version_0_1_0(name):
    saved, head = torch.load(Path(__file__).parents[1] / f"nn/saved/{name}-0.1.0.pt"), HEAD_BUILDERS_0_1_0[name]()
    head.load_state_dict(saved["state"])
    for key, value in saved["state"].items():
        torch.testing.assert_close(head.state_dict()[key], value, rtol=0, atol=0, check_dtype=False)
    torch.testing.assert_close(head.eval()(saved["embeddings"], saved["labels"]), saved["loss"])
    if "suspects" in saved:
        assert torch.equal(head.suspects(0.2).indices, saved["suspects"])
