"""Lightning's DDP strategy, for a module that holds a sharded head. Importing this needs `lightning`."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn

from fastloss.checkpoint.state import load, save
from fastloss.nn.margin_softmax import MarginSoftmaxLoss
from fastloss.nn.parallelism import exclude_from_ddp


class ShardedHeadStrategy(DDPStrategy):
    """Excludes the head from DDP, and saves each checkpoint as a directory that resumes on any number of ranks.

    Build the head in the module's `setup()`, where the process group exists.
    """

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        return True  # load_checkpoint needs the optimizers

    @property
    def lightning_restore_optimizer(self) -> bool:
        return False

    def _get_module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def _find_head(self) -> tuple[str, MarginSoftmaxLoss]:
        """Returns the prefix of the head's keys in the module's state dict, and the head."""
        modules = self._get_module().named_modules()
        heads = [(f"{name}.", module) for name, module in modules if isinstance(module, MarginSoftmaxLoss)]
        if len(heads) != 1:
            raise ValueError(
                f"ShardedHeadStrategy needs a module with one fastloss head, built in setup(); got {len(heads)}"
            )
        return heads[0]

    def setup(self, trainer: Trainer) -> None:
        self._find_head()
        exclude_from_ddp(self._get_module())
        super().setup(trainer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        prefix, head = self._find_head()
        extra = {key: value for key, value in checkpoint.items() if key != "optimizer_states"}
        extra["state_dict"] = {key: value for key, value in extra["state_dict"].items() if not key.startswith(prefix)}
        save(filepath, head, self.optimizers if "optimizer_states" in checkpoint else (), extra=extra)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        is_fitting = self._get_module().trainer.state.fn == TrainerFn.FITTING
        return load(checkpoint_path, self._find_head()[1], self.optimizers if is_fitting else ())

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        prefix, head = self._find_head()
        self._get_module().load_state_dict(checkpoint["state_dict"] | head.state_dict(prefix=prefix), strict=strict)
