"""Training and resuming with the trainers of transformers and sentence-transformers."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastloss
from tests.integrations import toy_task
from tests.integrations.toy_task import EMBEDDING_SIZE, NUM_CLASSES, NUM_SAMPLES
from tests.ranks import run_ranks

QUIET_OPTIONS = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
TRAINING_OPTIONS = {"max_steps": 6, "save_steps": 3, "learning_rate": 0.01}


def build_head(**options):
    options |= {"num_samples": NUM_SAMPLES, "scale": 16, "correction_start": 1, "dtype": torch.float64}
    return toy_task.initialize_centers(fastloss.RepFaceLoss(NUM_CLASSES, EMBEDDING_SIZE, **options))


class Model(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.backbone, self.head = toy_task.build_backbone().double(), build_head(**options)

    def forward(self, inputs, labels, indices):
        return {"loss": self.head(self.backbone(inputs), labels, indices=indices)}


def fit_model(output_directory, checkpoint_path=None, sharded=False, use_callback=True):
    from transformers import Trainer, TrainingArguments

    from fastloss.checkpoint.transformers import HeadCallback

    model = Model(process_group=dist.group.WORLD if sharded else None)
    world_size = dist.get_world_size() if sharded else 1
    samples = [{"inputs": features, "labels": label} for features, label in toy_task.make_dataset(torch.float64)]
    arguments = TrainingArguments(
        output_directory,
        per_device_train_batch_size=24 // world_size,
        remove_unused_columns=False,
        **QUIET_OPTIONS,
        **TRAINING_OPTIONS,
    )
    callbacks = [HeadCallback(model.head)] if sharded and use_callback else []
    if not use_callback:
        fastloss.exclude_from_ddp(model)
    trainer = Trainer(model, arguments, train_dataset=fastloss.IndexedDataset(samples), callbacks=callbacks)
    trainer.train(checkpoint_path)
    return model.backbone.state_dict(), model.head.suspects(-2).score, model.head.weight.detach()


def test_trainer_with_sharded_head_matches_single_process_and_resumes(tmp_path):
    def run_rank():
        rank = str(dist.get_rank())  # as a launcher sets them
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        uninterrupted = fit_model(tmp_path / "first", sharded=True)
        resumed = fit_model(tmp_path / "second", str(tmp_path / "first/checkpoint-3"), sharded=True)
        torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)
        with pytest.raises(RuntimeError, match="HeadCallback"):
            fit_model(tmp_path / "third", sharded=True, use_callback=False)
        return uninterrupted

    expected = fit_model(tmp_path / "single")
    resumed = fit_model(tmp_path / "resumed", str(tmp_path / "single/checkpoint-3"))
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
    results = run_ranks(2, run_rank)
    torch.testing.assert_close((*results[0][:2], torch.cat([weight for *_, weight in results])), expected)
    final_head = build_head()
    fastloss.checkpoint.load(tmp_path / "first/head", final_head)
    torch.testing.assert_close(final_head.weight, expected[2])


class ClassificationLoss(nn.Module):
    """The loss from docs/migration.md."""

    def __init__(self, model, head):
        super().__init__()
        self.model, self.head = model, head

    def forward(self, features, labels):
        embeddings = self.model(features[0])["sentence_embedding"]
        return self.head(embeddings, labels[:, 0], indices=labels[:, 1])


def test_sentence_transformers_resumes_head_inside_loss(tmp_path):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.modules import StaticEmbedding
    from tokenizers import Tokenizer, models, pre_tokenizers

    from fastloss.checkpoint.transformers import HeadCallback

    def fit_model(output_directory, checkpoint_path=None):
        torch.manual_seed(0)
        tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(NUM_SAMPLES)}, unk_token="0"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        model = st.SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=EMBEDDING_SIZE)])
        head = build_head()
        texts = [f"{row % NUM_CLASSES} {row}" for row in range(NUM_SAMPLES)]
        dataset = Dataset.from_dict({"text": texts, "label": [[row % NUM_CLASSES, row] for row in range(NUM_SAMPLES)]})
        arguments = st.SentenceTransformerTrainingArguments(
            output_directory, per_device_train_batch_size=24, **QUIET_OPTIONS, **TRAINING_OPTIONS
        )
        loss, callbacks = ClassificationLoss(model, head), [HeadCallback(head)]
        trainer = st.SentenceTransformerTrainer(model, arguments, dataset, loss=loss, callbacks=callbacks)
        trainer.train(checkpoint_path)
        assert head.weight.grad is None
        return head

    uninterrupted = fit_model(tmp_path / "first")
    assert not torch.equal(uninterrupted.weight, build_head().weight)
    assert len(uninterrupted.suspects(-2).indices) > NUM_SAMPLES // 2
    resumed = fit_model(tmp_path / "second", str(tmp_path / "first/checkpoint-3"))
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
