"""The pickled state of heads, margins and minings, and its conversion from releases 0.1.0 and 0.2.0.

The state is that of any `nn.Module`, without the internal attributes. Those that must survive are stored as plain
values under `PICKLE_KEY`, with keys that stay the same when an attribute is renamed:

    settings               {name: (float, tensor)}
    specs                  {name: the fields of a `StateSpec`}
    head_num_classes, head_count
    and for a head: shard, may_be_uninitialized, is_standalone, saved_by_callback, last_call
"""

from typing import Any

PICKLE_KEY = "fastloss_state"
# Caches, references to an optimizer and derived values in the heads of earlier releases.
OBSOLETE_HEAD_ATTRIBUTES = (
    *("_history", "_placed", "_first_sample", "replica_group"),
    *("_mailbox", "_stats", "_watch", "num_classes"),  # 0.1.0
    *("_checked", "_ready_for", "_last_call", "fused_optimizer", "inbox", "trial_optimizer"),  # 0.2.0
)


def is_from_0_1_0(state: dict[str, Any]) -> bool:
    return "_initial" in state and "_saved" in state


def _is_from_0_2_0(state: dict[str, Any]) -> bool:
    return "entries" in state and "heads_served" in state


def upgrade_module_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of the pickled `state` of a `Stateful` module, in the current format."""
    state = dict(state)
    if is_from_0_1_0(state):  # the running state was in plain attributes, and the name of a setting began with "_"
        initial_values, names = state.pop("_initial"), state.pop("_saved")
        settings = {name[1:]: value for name, value in initial_values.items() if name not in names}
        specs = {name: (initial_values[name], state[name].dtype, False, None, None) for name in names}
        state["_buffers"] = state["_buffers"] | {name: state.pop(name) for name in names}
        head_num_classes, head_count = None, 0
    elif _is_from_0_2_0(state):
        settings, specs = state.pop("settings"), state.pop("entries")
        head_num_classes, head_count = state.pop("num_classes_served"), state.pop("heads_served")
    else:
        return state
    state[PICKLE_KEY] = {
        "settings": {name: (value, state.pop(f"_{name}")) for name, value in settings.items()},
        "specs": specs,
        "head_num_classes": head_num_classes,
        "head_count": head_count,
    }
    return state


def upgrade_head_state(state: dict[str, Any]) -> dict[str, Any]:
    """Returns the pickled `state` of a head in the current format."""
    if not (is_from_0_1_0(state) or _is_from_0_2_0(state)):
        return state
    state = upgrade_module_state({name: value for name, value in state.items() if name not in OBSOLETE_HEAD_ATTRIBUTES})
    state[PICKLE_KEY] |= {
        "shard": state.pop("shard")[0],  # its `num_classes`; a head with a process group cannot be pickled
        "may_be_uninitialized": state.pop("_may_be_unset", False),
        "is_standalone": state.pop("works_alone", False),
        "saved_by_callback": state.pop("saved_by_callback", False),
        "last_call": ({}, None),
    }
    state["_parameters"] = {"learned_scale": None} | state["_parameters"]  # 0.2.0 added both options
    if "class_weights" not in state["_buffers"]:
        state["class_weights"] = None
    return state
