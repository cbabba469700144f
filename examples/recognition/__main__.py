"""Trains a tuned ArcFace and RepFace on generated characters with 40% wrong labels, and lists the suspect labels.
To train on your own files, use `fastloss train`, or copy this script."""

import argparse
import logging
import sys
from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fastloss
from fastloss.cli.arguments import parse_positive_int
from fastloss.cli.figures import save_figure
from fastloss.cli.readers.options import DataOptions
from fastloss.cli.readers.splits import flip_labels
from fastloss.cli.review.output import write_audit
from fastloss.cli.review.repface import RepFaceResult
from fastloss.cli.trainer import glyphs
from fastloss.cli.trainer.backbones import build_backbone
from fastloss.cli.trainer.batches import augment_images
from fastloss.cli.trainer.output import create_run_directory

EMBEDDING_SIZE, BATCH_SIZE, FAR = 128, 128, 1e-3
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@torch.no_grad()
def embed_images(backbone: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([backbone.eval()(batch.to(DEVICE)) for batch in images.split(BATCH_SIZE)])


def train_backbone(
    name: str, backbone: nn.Module, head: nn.Module, train_set: TensorDataset, eval_set: TensorDataset, epochs: int
) -> list[float]:
    """Return the true accept rate on `eval_set` after each epoch."""
    # RepFace keeps a memory for each sample, so the batches carry the samples' indices.
    generator = torch.Generator().manual_seed(0)
    loader = DataLoader(fastloss.IndexedDataset(train_set), BATCH_SIZE, True, drop_last=True, generator=generator)
    optimizer = torch.optim.SGD([*backbone.parameters(), *head.parameters()], lr=0.1, momentum=0.9, weight_decay=5e-4)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 0.1, epochs * len(loader), pct_start=0.1, cycle_momentum=False
    )
    true_accept_rates = []
    for epoch in range(1, epochs + 1):
        backbone.train()
        for images, labels, indices in loader:
            shifts = torch.randint(-2, 3, (BATCH_SIZE, 2), generator=generator)
            images = augment_images(images, shifts, mirror_mask=torch.zeros(BATCH_SIZE, dtype=torch.bool))
            loss = head(backbone(images.to(DEVICE)), labels.to(DEVICE), indices=indices)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        eval_images, eval_labels = eval_set.tensors
        result = fastloss.metrics.evaluate_verification(embed_images(backbone, eval_images), eval_labels, far=[FAR])
        true_accept_rates.append(float(result.tar[0]))
        print(f"{name} {epoch:3}/{epochs}  unseen classes: EER {result.eer:5.1%}, TAR {result.tar[0]:5.1%}", flush=True)
    return true_accept_rates


def main(arguments: Sequence[str] | None = None) -> None:
    usage = "%(prog)s [--epochs N]\nFor your own data and all other options: fastloss train DATA ..."
    parser = argparse.ArgumentParser("python -m examples.recognition", usage, __doc__)
    parser.add_argument("--epochs", type=parse_positive_int, default=20, metavar="N", help="default: %(default)s")
    options = parser.parse_args(arguments)
    logging.basicConfig(format="%(message)s", stream=sys.stdout, level=logging.INFO)

    clean_glyphs, eval_glyphs = glyphs.generate_glyphs()
    noisy_glyphs = flip_labels(clean_glyphs, glyphs.FLIP_FRACTION, seed=0)
    train_set, eval_set = glyphs.convert_to_tensors(noisy_glyphs), glyphs.convert_to_tensors(eval_glyphs)
    num_classes = len(noisy_glyphs.class_names)
    torch.manual_seed(0)
    arcface = fastloss.MarginSoftmaxLoss(
        num_classes, EMBEDDING_SIZE, margin=fastloss.ArcFace(glyphs.TUNED_MARGIN), scale=glyphs.TUNED_SCALE
    )
    repface = fastloss.RepFaceLoss(num_classes, EMBEDDING_SIZE, num_samples=len(train_set))

    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "epoch", "ylabel": f"true accept rate at FAR {FAR:g}"})
    for name, head in {"ArcFace": arcface, "RepFace": repface}.items():
        torch.manual_seed(0)
        backbone = build_backbone("small", glyphs.SHAPE, EMBEDDING_SIZE).to(DEVICE)
        rates = train_backbone(name, backbone, head.to(DEVICE), train_set, eval_set, options.epochs)
        axes.plot(range(1, options.epochs + 1), rates, marker=".", label=f"{name}: {rates[-1]:.1%}")
    axes.legend()

    # RepFace's suspects come from training. The audit adds outliers and duplicate classes.
    images, labels = train_set.tensors
    report = fastloss.audit(embed_images(backbone, images), labels)
    directory = create_run_directory("glyphs")
    save_figure(figure, directory / "curves.png", dpi=110)
    write_audit(
        directory,
        noisy_glyphs,
        None,
        DataOptions(),
        report,
        repface=RepFaceResult(noisy_glyphs, repface.suspects()) if repface.correcting else None,
        flipped_mask=noisy_glyphs.labels != clean_glyphs.labels,
        plot_shape=glyphs.SHAPE,
    )
    print(f"Open {directory / 'report.html'} to review the suspects, and {directory / 'curves.png'} to compare.")


if __name__ == "__main__":
    main()
