"""Applies the `class_mapping` and `sample_mapping` of a load to the checkpoint's tensors."""

from typing import Any

from fastloss.nn import table_checksum
from fastloss.nn.optimizer_state import OptimizerChain, RowState
from fastloss.nn.remapping import IndexMapping, check_submodules


class CheckpointRemapper:
    """Call `predict_metadata`, `check_state` and `remap_state`, in that order."""

    def __init__(self, head: Any, class_mapping: Any, sample_mapping: Any) -> None:
        self.head, self.class_mapping, self.sample_mapping = head, class_mapping, sample_mapping
        self.classes: IndexMapping | None = None
        self.samples: IndexMapping | None = None
        self.row_states: list[RowState] = []

    def predict_metadata(self, common: dict[str, Any]) -> dict[str, Any]:
        """Validates the mappings, and returns a copy of `common` with the shapes that they will produce."""
        head, common = self.head, common | {"split": dict(common["split"]), "head": dict(common["head"])}
        layout, tables, device = head.get_sharded_layout(), head.get_tables(), head.weight.device

        def update_shapes(keys: set[str]) -> None:
            for key in keys & common["split"].keys():
                row_count, *row_shape = common["split"][key]["shape"]
                row_count = layout[key][1] if key in tables else row_count // common["num_classes"] * head.num_classes
                common["split"][key] = common["split"][key] | {"shape": [row_count, *row_shape]}

        if self.class_mapping is not None:
            self.classes = IndexMapping(self.class_mapping, common["num_classes"], head.num_classes, head.shard, device)
            update_shapes(layout.keys() - tables.keys())
            common["num_classes"], head_state = head.num_classes, head.named_state()
            common["head"] |= {key: head_state[key] for key in head.list_per_class_keys() if key in common["head"]}
        if self.sample_mapping is not None:
            if not (sample_keys := layout.keys() & tables.keys() & common["split"].keys()):
                raise ValueError("sample_mapping needs a memory bank, in the checkpoint and in the head")
            key = min(sample_keys)
            old_count, new_count = common["split"][key]["shape"][0], layout[key][1]
            self.samples = IndexMapping(self.sample_mapping, old_count, new_count, head.shard, device)
            update_shapes(sample_keys)
        return common

    def check_state(self, state: dict[str, Any], optimizer_states: list[tuple[Any, dict[str, Any]]]) -> None:
        """Raises unless the saved `state` and each (optimizer, its saved state for the weight) can be remapped."""
        if self.classes is not None:
            check_submodules(self.head, self.head.num_classes, state)
            self.row_states = []
            for optimizer, saved in optimizer_states:
                chain = OptimizerChain(optimizer, self.head.weight)
                self.row_states += chain.describe_state(saved, state["weight"], self.classes.adds_indices())

    def remap_state(self, state: dict[str, Any], weight_only: bool) -> None:
        """Replaces the tensors in `state`, and in the optimizer states that were passed to `check_state`."""
        head, get_tensor, set_tensor = self.head, state.__getitem__, state.__setitem__
        if self.classes is not None:
            # A setting that was built on the meta device may have no values.
            settings = {key: head.named_state()[key] for key in head.list_per_class_keys()}
            settings = {key: value for key, value in settings.items() if not (value.is_meta or value.isnan().any())}
            head.remap_class_tensors(self.classes, get_tensor, set_tensor, self.row_states, settings, weight_only)
            state.pop(table_checksum.KEY, None)  # it encodes the saved number of classes
        if self.samples is not None:
            head.remap_sample_tensors(self.samples, get_tensor, set_tensor)
