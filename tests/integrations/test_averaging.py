"""Weight averaging copies the running state, and corrupts neither the trained head's memory bank nor `suspects`."""

import copy

import lightning
import pytest
import timm.utils
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn
from torch.utils.data import DataLoader, TensorDataset

from tests.integrations.stateful_head import (
    NUM_SAMPLES,
    assert_suspect_labels_match_data,
    build_head,
    make_data,
    train_head,
)

QUIET_OPTIONS = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


def copy_bank(head):
    return {key: value.clone() for key, value in head.state_dict().items() if key.startswith("bank")}


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"avg_fn": get_ema_avg_fn(0.5)}, {"multi_avg_fn": get_ema_multi_avg_fn(0.5)}],
    ids=["avg_fn", "multi_avg_fn"],
)
def test_averaged_model_tracks_running_state(use_buffers, options):
    head = build_head()
    average = AveragedModel(head, use_buffers=use_buffers, **options)
    train_head(head, after_step=lambda step: average.update_parameters(head))
    torch.testing.assert_close(average.module.margin.mean, head.margin.mean, rtol=0.02 * use_buffers, atol=0)
    assert_suspect_labels_match_data(average.module)
    assert average(*make_data()).isfinite()
    assert average.module.stats.correcting


@pytest.mark.parametrize("ema_type", [timm.utils.ModelEmaV2, timm.utils.ModelEmaV3])
@pytest.mark.parametrize("decay", [0.5, 0.9999])
def test_timm_ema_does_not_overwrite_bank(ema_type, decay):
    head = build_head()
    average = ema_type(head, decay=decay)
    train_head(head, after_step=lambda step: average.update(head))
    with pytest.raises(RuntimeError, match="is an average"):
        average.module.suspects()
    expected_bank = copy_bank(head)
    head.load_state_dict(average.module.state_dict())
    torch.testing.assert_close(copy_bank(head), expected_bank, rtol=0, atol=0)
    assert_suspect_labels_match_data(head)


def test_lightning_weight_averaging_preserves_bank():
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.head = build_head()

        def training_step(self, batch):
            loss = self.head(*batch[:2], indices=batch[2])
            banks.append(copy_bank(self.head))
            return loss

        def validation_step(self, batch):
            self.head(*batch[:2])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    banks, model, loader = [], Model(), DataLoader(TensorDataset(*make_data(), torch.arange(NUM_SAMPLES)), 25)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=WeightAveraging(), **QUIET_OPTIONS)
    trainer.fit(model, loader, loader)
    torch.testing.assert_close(copy_bank(model.head), banks[-1], rtol=0, atol=0)
    assert len(model.head.suspects(-2).indices) == NUM_SAMPLES
    model.head.train()(*make_data())
    assert model.head.stats.correcting


@pytest.mark.parametrize(
    "compute_mean",
    [lambda total, original: total / 3, lambda total, original: (total / 3).to(original.dtype)],
    ids=["promoted_dtype", "original_dtype"],
)
def test_load_averaged_state_dicts_resets_bank(compute_mean):
    head, states, loaded = build_head(), [], build_head()
    train_head(head, 5, lambda step: states.append(copy.deepcopy(head.state_dict())))
    totals = {key: sum(state[key] for state in states[2:]) for key in states[0]}
    loaded.load_state_dict({key: compute_mean(total, states[0][key]) for key, total in totals.items()})
    torch.testing.assert_close(loaded.margin.mean, states[3]["margin.mean"], rtol=1e-3, atol=0)
    with pytest.raises(RuntimeError, match="nothing recorded"):
        loaded.suspects()


def test_load_bf16_state_dict_preserves_bank():
    head, loaded = train_head(build_head()), build_head()
    loaded.load_state_dict(
        {key: value.bfloat16() if value.is_floating_point() else value for key, value in head.state_dict().items()}
    )
    assert torch.equal(loaded.bank_labels, head.bank_labels)
