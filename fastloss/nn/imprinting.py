"""Weight imprinting: sets each class's center to the direction of its mean embedding (Qi, Brown and Lowe 2018)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastloss.checks import check_range, get_accumulation_dtype
from fastloss.distributed import BatchExchange, Shard
from fastloss.nn.deepspeed import edit_master_weights
from fastloss.nn.optimizer_state import find_optimizers


@torch.no_grad()
def imprint_centers(
    weight: Tensor, shard: Shard, group: Any, embeddings: Tensor, labels: Tensor, ignore_index: int
) -> None:
    """Uses the samples of all ranks in `group`. The new centers get the mean norm of the other classes' centers."""
    embeddings = embeddings.to(get_accumulation_dtype(embeddings.dtype, weight.dtype))
    if group is not None:
        exchange = BatchExchange(group, len(labels))
        embeddings, labels = exchange.all_gather(embeddings), exchange.all_gather(labels)
    is_valid = labels != ignore_index
    check_range("labels", labels.cpu(), shard.num_classes, ~is_valid.cpu())
    classes, class_indices = labels[is_valid].unique(return_inverse=True)
    sums = embeddings.new_zeros(len(classes), embeddings.shape[1])
    sums.index_put_((class_indices,), embeddings[is_valid], accumulate=True)
    if len(invalid_classes := classes[~(sums.isfinite().all(1) & sums.any(1))]):
        raise ValueError(
            f"the embeddings of class {invalid_classes[0].item()} have no direction: their mean is zero or not finite"
        )

    centers = weight.unflatten(0, (shard.stop - shard.start, -1))
    is_local = (classes >= shard.start) & (classes < shard.stop)
    local_classes, norms = classes[is_local] - shard.start, torch.linalg.vector_norm(centers, dim=2).float().mean(1)
    # The norm of a center sets its effective learning rate, and that of an untrained center is not representative.
    if len(classes) < shard.num_classes:
        norm_sum = shard.all_reduce_(norms.index_fill(0, local_classes, 0).sum())
        mean_norm = norm_sum / (shard.num_classes - len(classes))
    else:
        mean_norm = shard.all_reduce_(norms.sum()) / shard.num_classes
    new_centers = (F.normalize(sums[is_local]) * (mean_norm if mean_norm > 0 else 1))[:, None]
    # An optimizer's copy of the weight would restore the old centers at its next steps.
    copies = [copy for chain in find_optimizers(weight) for copy in chain.list_weight_copies()]
    with edit_master_weights(weight) as master_weights:
        for tensor in (weight, *copies, *master_weights):
            tensor.unflatten(0, centers.shape[:2])[local_classes.to(tensor.device)] = new_centers.to(tensor)
