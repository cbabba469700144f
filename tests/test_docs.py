"""Test that the docs' snippets run, their commands parse, their links resolve, and the reference matches the code."""

import argparse
import inspect
import operator
import re
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import lightning
import numpy as np
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from PIL import Image
from pytorch_metric_learning import losses
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import fastloss
from tests.integrations import toy_task
from tests.ranks import run_ranks

ROOT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def build_namespace():
    """Return the variables that the snippets assume the reader's training script defines."""
    dataset, backbone = toy_task.make_dataset(), torch.nn.Linear(toy_task.NUM_FEATURES, 512)
    head, (images, labels) = fastloss.RepFaceLoss(toy_task.NUM_CLASSES, 512), dataset[:8]
    return {
        "torch": torch,
        "fastloss": fastloss,
        "dist": dist,
        "DistributedDataParallel": DistributedDataParallel,
        "dataset": dataset,
        "num_classes": toy_task.NUM_CLASSES,
        "images": images,
        "labels": labels,
        "indices": torch.arange(8),
        "backbone": backbone,
        "head": head,
        "device": "cpu",
        "epoch": 0,
        "optimizer": torch.optim.SGD(head.parameters(), lr=0.1),
        "features": backbone(images),
    }


def build_migration_namespace(namespace):
    """Return stubs for the third-party trainers on the migration page, and write their checkpoint files."""
    num_classes, backbone = toy_task.NUM_CLASSES, namespace["backbone"]
    weight = torch.nn.Parameter(torch.randn(num_classes, 512))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    saved = {"state_dict_backbone": backbone.state_dict(), "state_lr_scheduler": scheduler.state_dict()}
    saved |= {"state_dict_softmax_fc": {"weight": weight.detach()}, "state_optimizer": optimizer.state_dict()}
    torch.save(saved | {"epoch": 1, "global_step": 9}, "checkpoint_gpu_0.pt")
    torch.save(losses.ArcFaceLoss(num_classes, 512).state_dict(), "metric_loss_20.pth")
    cfg = {"num_classes": num_classes, "embedding_size": 512, "margin_list": (1, 0.5, 0), "sample_rate": 1}

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.backbone = backbone

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def build_trainer(strategy, devices):
        environment = LightningEnvironment()
        return lightning.Trainer(strategy=strategy, accelerator="cpu", plugins=[environment], max_steps=2, logger=False)

    return {
        "cfg": SimpleNamespace(interclass_filtering_threshold=0, output=".", fp16=False, **cfg),
        "distributed": dist,
        "backbone": SimpleNamespace(module=backbone),
        "lr_scheduler": scheduler,
        "embedding_size": 512,
        "self": SimpleNamespace(class_num=num_classes, hparams=SimpleNamespace(m=0.4, h=0.333, s=64.0)),
        "trunk": backbone,
        "lightning": SimpleNamespace(LightningModule=Module, Trainer=build_trainer),
        "loader": DataLoader(fastloss.IndexedDataset(namespace["dataset"]), 8),
    }


def run_page(page, working_directory):
    drawings = [(Image.new("L", (105, 105), 255), label) for label in range(3)]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(working_directory)
        patch.setitem(sys.modules, "torchvision.datasets", SimpleNamespace(Omniglot=lambda *_, **__: drawings))
        namespace = build_namespace()
        if page == "migration":
            namespace |= build_migration_namespace(namespace)
        for snippet_number, block in enumerate(read_code_blocks(page, "python"), 1):
            exec(compile(block, f"{page}.md, snippet {snippet_number}", "exec"), namespace)
            if "module_partial_fc" in namespace:
                namespace["opt"] = torch.optim.SGD(namespace["module_partial_fc"].parameters(), lr=0.1)
        if page == "migration":
            namespace["self"].model = lambda images: (namespace["trunk"](images), torch.ones(8, 1))
            assert namespace["training_step"](
                namespace["self"], (namespace["images"], namespace["labels"]), 0
            ).isfinite()
        if page == "distributed":  # run the checkpoint snippet again, so that it resumes
            exec(read_code_blocks(page, "python")[-1], namespace)
            assert namespace["extra"]["epoch"] == 0
        if page == "benchmarks":
            assert np.load("data/omniglot28.npz")["x_eval"].shape == (3, 28, 28)
        assert "loss" not in namespace or isinstance(namespace["loss"], torch.nn.Module) or namespace["loss"].isfinite()


@pytest.mark.parametrize("page", [page for page in PAGES if read_code_blocks(page, "python")])
def test_python_snippets_run(page, tmp_path):
    if page in ("distributed", "migration"):
        run_ranks(1, run_page, page, tmp_path)
    else:
        run_page(page, tmp_path)


def test_rule_file_example_matches_python_example(tmp_path):
    namespace = {}
    exec(read_code_blocks("attributes", "python")[0], namespace)
    (tmp_path / "rules.toml").write_text(*read_code_blocks("attributes", "toml"))
    assert fastloss.rules.Rules.load(tmp_path / "rules.toml").rules == namespace["rules"].rules


def find_commands():
    text = "\n".join(path.read_text() for path in PAGES.values()).replace("\\\n", " ")
    return sorted({line.strip() for line in re.findall(r" -m ((?:benchmarks|examples|fastloss)\.[^`#\n]+)", text)})


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("command", find_commands())
def test_commands_parse(command):
    class ArgumentsParsed(BaseException):
        pass

    def parse_and_stop(parser, *_):
        parse_args(parser, arguments)
        raise ArgumentsParsed

    module, *arguments = shlex.split(command)
    parse_args = argparse.ArgumentParser.parse_args
    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop), pytest.raises(ArgumentsParsed):
        runpy.run_module(module, run_name="__main__")


def test_readme_test_command_matches_ci():
    (command,) = (line for block in read_code_blocks("README", "sh") for line in block.splitlines() if "pytest" in line)
    assert command in (ROOT / ".ci/run").read_text()


@pytest.mark.parametrize("path", PAGES.values(), ids=list(PAGES))
def test_links_resolve(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text()):
        headings = re.findall(r"^#+ (.*)", (path.parent / target if target else path).read_text(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)]


def find_documented_signatures():
    """Return (name, signature) for each call in the reference that starts an entry or follows "and"."""
    pattern = r"(?:^- |^\| |\band\s+)`([\w.]+)(\([^`]*\))`"
    return re.findall(pattern, PAGES["reference"].read_text(), re.MULTILINE)


def test_reference_signatures_match_code():
    signatures = find_documented_signatures()
    assert len(signatures) == len(dict(signatures)), "the reference must give each signature once"
    for name, documented in signatures:
        parameters = inspect.signature(operator.attrgetter(name)(fastloss)).parameters.values()
        expected = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
        assert documented == str(inspect.Signature(expected)), name


def test_reference_lists_every_public_name():
    modules = [name for name in fastloss.__all__ if inspect.ismodule(getattr(fastloss, name))]
    public = [name for name in fastloss.__all__ if name not in modules]
    public += [f"{m}.{name}" for m in modules for name in getattr(fastloss, m).__all__ if name not in fastloss.__all__]
    text, signatures = PAGES["reference"].read_text(), dict(find_documented_signatures())
    assert [name for name in public if name not in signatures and f"`{name}`" not in text] == []


def test_reference_head_attributes_exist():
    head = fastloss.MarginSoftmaxLoss(10, 4)
    attributes = re.findall(r"`head\.([\w.]+)`", PAGES["reference"].read_text())
    assert {"shard.start", "shard.stop", "replica_group"} <= set(attributes)
    head(torch.randn(2, 4), torch.arange(2))
    operator.attrgetter(*attributes)(head)
