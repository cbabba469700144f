"""A callback for the trainers of transformers and sentence-transformers. Importing this needs `transformers`."""

import functools
import uuid
from pathlib import Path
from typing import Any

from torch import nn
from transformers import TrainerCallback
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from fastloss.checkpoint.manifest import exists
from fastloss.checkpoint.ranks import CheckpointError, RankGroup
from fastloss.checkpoint.state import load, read_extra, save
from fastloss.nn.margin_softmax import MarginSoftmaxLoss
from fastloss.nn.parallelism import exclude_from_ddp, is_inside_transformers_trainer

HEAD_DIRECTORY = "head"


def _keep_local_shard(head: MarginSoftmaxLoss, path: str, _: nn.Module, state: dict[str, Any], *args: Any) -> None:
    """Keeps the trainer from loading rank 0's shard on every rank. The callback loads the right shard later."""
    if is_inside_transformers_trainer():
        state.update(head.state_dict(prefix=f"{args[0]}{path}."))


class HeadCallback(TrainerCallback, ExportableState):
    """Saves and restores a head that the trainer's own checkpoints would miss: a sharded one, or one inside a loss.

    Each checkpoint, and `output_dir` when training ends, gets a subdirectory `head` with all shards and the optimizer
    state, which `fastloss.checkpoint.load` reads. The callback also excludes a sharded head from DDP.

    Args:
        head: the head. Pass the callback to the trainer's constructor, in `callbacks=`.
    """

    def __init__(self, head: MarginSoftmaxLoss | None = None) -> None:
        self.head = head  # None if rebuilt by `restore_callback_states_from_checkpoint`, which is unsupported
        self.run_id, self.output_dir, self.saved_step = "", "", -1

    def state(self) -> dict[str, Any]:
        """Saved in trainer_state.json, so that a resumed run can identify its own checkpoints."""
        return {"args": {}, "attributes": {"run": self.run_id, "output_dir": self.output_dir}}

    def _get_head(self) -> MarginSoftmaxLoss:
        if self.head is None:
            raise ValueError("HeadCallback needs the head, and restore_callback_states_from_checkpoint=False")
        return self.head

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        head, model = self._get_head(), kwargs["model"]
        head.saved_by_callback = True
        exclude_from_ddp(model)
        for path, module in model.named_modules():
            if module is head:
                model.register_load_state_dict_pre_hook(functools.partial(_keep_local_shard, head, path))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step > 0:
            load(self._find_resume_directory(args, state), self._get_head(), _unwrap_optimizer(kwargs["optimizer"]))
        self.run_id = self.run_id or RankGroup.from_head(self._get_head()).all_gather(uuid.uuid4().hex)[0]
        self.output_dir, self.saved_step = str(Path(args.output_dir).absolute()), -1
        state.stateful_callbacks[type(self).__name__] = self.state()

    def _find_resume_directory(self, args: Any, state: Any) -> Path:
        """The trainer does not tell a callback which directory it resumes from."""
        saved = state.stateful_callbacks.get(type(self).__name__, {}).get("attributes", {})
        name, self.run_id = f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}", saved.get("run", "")
        directories = [
            Path(parent, name, HEAD_DIRECTORY) for parent in (args.output_dir, saved.get("output_dir")) if parent
        ]
        if isinstance(args.resume_from_checkpoint, str):
            directories.insert(0, Path(args.resume_from_checkpoint, HEAD_DIRECTORY))
        for directory in directories:
            if exists(directory) and read_extra(directory) == {"run": self.run_id, "step": state.global_step}:
                return directory
        raise CheckpointError(
            f"no head checkpoint of this run exists in {', '.join(map(str, directories))}; it must have been "
            "saved with HeadCallback, and if it has moved, TrainingArguments' resume_from_checkpoint must name it too"
        )

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._get_head().zero_grad()  # the trainer zeroes only the model's gradients

    def _save_head(self, directory: Path, state: Any, optimizer: Any) -> None:
        save(
            directory / HEAD_DIRECTORY,
            self._get_head(),
            _unwrap_optimizer(optimizer),
            extra={"run": self.run_id, "step": state.global_step},
        )

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.saved_step != state.global_step:
            self._save_head(
                Path(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"), state, kwargs["optimizer"]
            )
            self.saved_step = state.global_step

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save:  # ahead of the trainer, which deletes older checkpoints before it calls `on_save`
            self.on_save(args, state, control, **kwargs)

    on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            load(Path(state.best_model_checkpoint, HEAD_DIRECTORY), self._get_head())
        self._save_head(Path(args.output_dir), state, None)


def _unwrap_optimizer(optimizer: Any) -> list[Any]:
    """Removes accelerate's wrapper, and returns a list for `save` and `load`."""
    return [] if optimizer is None else [getattr(optimizer, "optimizer", optimizer)]
