"""The hyperparameters of a run, and the names of its heads and files."""

from dataclasses import dataclass

HEAD_NAMES = {"arcface": "ArcFace", "cosface": "CosFace", "adaface": "AdaFace", "repface": "RepFace"}
SETTINGS_FILE_NAME = "settings.json"  # in the run directory
WEIGHTS_FILE_NAME = "backbone.pt"  # in each head's subdirectory


@dataclass(frozen=True)
class TrainingConfig:
    """The field names are keys in settings.json, and the values must not change when a run resumes."""

    backbone: str = "small"
    pretrained: bool = False
    embedding_size: int = 128
    sample_rate: float = 1.0
    scale: float | None = None  # of the heads other than RepFace; None is the head's default
    margin: float | None = None  # likewise
    epochs: int = 20
    batch_size: int = 128  # global, summed over all ranks
    optimizer: str = "sgd"
    lr: float = 0.1
    riemannian_lr: float | None = None  # of `RiemannianRMSprop` on a bf16 head; None trains the head with `optimizer`
    weight_decay: float = 5e-4
    clip: float | None = None
    shift: int = 2
    mirror: bool = False
    seed: int = 0
