"""Training, resuming and testing with Lightning, on one and two ranks."""

import os
import shutil

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader

import fastloss
from fastloss.checkpoint.lightning import ShardedHeadStrategy
from tests.integrations import toy_task
from tests.integrations.toy_task import EMBEDDING_SIZE, NUM_CLASSES, NUM_SAMPLES
from tests.ranks import run_ranks

BATCH_SIZE = 24  # summed over all ranks


class Model(lightning.LightningModule):
    def __init__(self, sharded):
        super().__init__()
        self.backbone, self.sharded, self.head = toy_task.build_backbone().double(), sharded, None
        self.step_count = 0

    def setup(self, stage):
        if self.head is None:
            group = dist.group.WORLD if self.sharded else None
            options = {"num_samples": NUM_SAMPLES, "scale": 16, "correction_start": 3, "dtype": torch.float64}
            self.head = fastloss.RepFaceLoss(NUM_CLASSES, EMBEDDING_SIZE, process_group=group, **options)
            toy_task.initialize_centers(self.head)

    def training_step(self, batch):
        inputs, labels, indices = batch
        loss = self.head(self.backbone(inputs), labels, indices=indices)
        self.step_count += 1
        self.log("accuracy", self.head.stats.accuracy)
        return loss

    def test_step(self, batch):
        inputs, labels, _ = batch
        self.log("loss", self.head(self.backbone(inputs), labels), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])]


def build_loader():
    """Splits each global batch over the ranks, so that the global batches are independent of the world size."""
    dataset = fastloss.IndexedDataset(toy_task.make_dataset(torch.float64))
    batches = [
        batch.tensor_split(dist.get_world_size())[dist.get_rank()]
        for batch in torch.arange(NUM_SAMPLES).split(BATCH_SIZE)
    ]
    return DataLoader(dataset, batch_sampler=batches)


def build_trainer(output_directory, epochs, strategy=None, **options):
    os.environ["LOCAL_RANK"] = str(dist.get_rank())  # as a launcher sets it
    return lightning.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy or ShardedHeadStrategy(),
        plugins=[LightningEnvironment()],
        max_epochs=epochs,
        callbacks=[ModelCheckpoint(output_directory, save_last=True)],
        use_distributed_sampler=False,
        gradient_clip_val=1.0,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def fit_model(output_directory, epochs, checkpoint_path=None, sharded=True, strategy=None):
    model = Model(sharded)
    build_trainer(output_directory, epochs, strategy).fit(model, build_loader(), ckpt_path=checkpoint_path)
    completed_epochs = 2 if checkpoint_path else 0
    assert model.step_count == (epochs - completed_epochs) * NUM_SAMPLES // BATCH_SIZE
    return model.backbone.state_dict(), model.head.suspects(min_score=-2).score, model.head.weight.detach()


def merge_shards(results):
    """Rank 0's backbone state and suspect scores, and the concatenated weight of all shards."""
    return *results[0][:2], torch.cat([weight for *_, weight in results])


@pytest.fixture(scope="module")
def uninterrupted_result(tmp_path_factory):
    return merge_shards(run_ranks(2, fit_model, tmp_path_factory.mktemp("uninterrupted_result"), 4))


def test_sharded_head_resumes_on_two_ranks_and_on_one(tmp_path, uninterrupted_result):
    def stop_and_resume():
        fit_model(tmp_path / "first", 2)
        if dist.get_rank() == 0:
            shutil.copytree(tmp_path / "first", tmp_path / "second")
        dist.barrier()
        return fit_model(tmp_path / "second", 4, "last")

    torch.testing.assert_close(merge_shards(run_ranks(2, stop_and_resume)), uninterrupted_result, rtol=0, atol=0)
    single_rank_results = run_ranks(1, fit_model, tmp_path / "third", 4, tmp_path / "first" / "last.ckpt")
    torch.testing.assert_close(merge_shards(single_rank_results), uninterrupted_result)
    assert sorted(path.name for path in (tmp_path / "first").iterdir()) == ["epoch=1-step=8.ckpt", "last.ckpt"]


def test_replicated_head_resumes_with_ddp_strategy(tmp_path, uninterrupted_result):
    def stop_and_resume():
        fit_model(tmp_path, 2, sharded=False, strategy="ddp")
        return fit_model(tmp_path, 4, tmp_path / "last.ckpt", sharded=False, strategy="ddp")

    for result in run_ranks(2, stop_and_resume):
        torch.testing.assert_close(result, uninterrupted_result)


@pytest.mark.parametrize("uses_grad_scaler", [False, True], ids=["bf16", "fp16"])
def test_fused_sgd_with_mixed_precision_and_clipping(uses_grad_scaler):
    class HeadOnlyModel(lightning.LightningModule):
        def __init__(self, fused):
            super().__init__()
            self.head = toy_task.initialize_centers(fastloss.MarginSoftmaxLoss(NUM_CLASSES, EMBEDDING_SIZE))
            self.fused = fused

        def training_step(self, batch):
            return self.head(*batch)

        def configure_optimizers(self):
            return fastloss.optim.SGD(self.head, 0.1) if self.fused else torch.optim.SGD(self.parameters(), 0.1)

    models = [HeadOnlyModel(fused=True), HeadOnlyModel(fused=False)]
    batches = [(torch.randn(8, EMBEDDING_SIZE), torch.arange(8) % NUM_CLASSES)]
    for model in models:
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0) if uses_grad_scaler else None
        precision = MixedPrecision("16-mixed" if uses_grad_scaler else "bf16-mixed", "cpu", scaler)
        flags = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, plugins=[precision], gradient_clip_val=0.1, **dict.fromkeys(flags, False)
        )
        trainer.fit(model, DataLoader(batches, batch_size=None))
    torch.testing.assert_close(models[0].head.weight, models[1].head.weight)
    weight_change = models[0].head.weight - HeadOnlyModel(fused=False).head.weight
    assert weight_change.norm().item() == pytest.approx(0.01, rel=0.01)


def test_trainer_test_loads_sharded_checkpoint(tmp_path):
    def run_rank():
        model, trainer = Model(sharded=True), build_trainer(tmp_path, 1)
        trainer.fit(model, build_loader())
        expected = trainer.test(model, build_loader(), verbose=False)
        actual = build_trainer(tmp_path, 1).test(
            Model(sharded=True), build_loader(), tmp_path / "last.ckpt", verbose=False
        )
        assert actual == expected

    run_ranks(2, run_rank)


def test_sharded_head_with_ddp_strategy_raises(tmp_path):
    def run_rank():
        model = Model(sharded=True)
        model.head = fastloss.RepFaceLoss(
            8, EMBEDDING_SIZE, num_samples=NUM_SAMPLES, process_group=dist.group.WORLD
        ).double()
        with pytest.raises(RuntimeError, match="DistributedDataParallel wraps it"):  # equal shards, which DDP accepts
            build_trainer(tmp_path / "wrapped", 1, "ddp").fit(model, build_loader())

    run_ranks(2, run_rank)
