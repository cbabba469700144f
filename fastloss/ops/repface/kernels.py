"""The three stages of rule.py as kernels of csrc/per_sample/repface.h."""

from typing import Any

import torch
from torch import Tensor

from fastloss.checks import check_range
from fastloss.native.per_sample import PerSampleKernel, count_sample_tasks, describe_view
from fastloss.ops.margin_softmax.kernels import CENTERS, describe_centers
from fastloss.ops.repface.args import (
    CATEGORY,
    SOFT_PROBABILITIES,
    RepFaceConfig,
    RepFaceInput,
    RepFaceOutput,
    RepFaceState,
    Schedule,
    StateLookup,
)

CONFIG, STATE, INPUT, BANK = "qqqq ddddd", "l vv fffff", "q lffb", "ifif qqq"  # the signatures of those structs
_COMPUTE_SCHEDULE = PerSampleKernel("compute_schedule", f"{CONFIG} {STATE} qq qq ll bff")
_LOOK_UP_STATE = PerSampleKernel("look_up_state", f"{INPUT} llf {CENTERS} ll qq f {BANK} ffl")
_APPLY_RULE = PerSampleKernel("apply_rule", f"{CONFIG} {STATE} {INPUT} qq fff fff")


def _describe_rule(config: RepFaceConfig, state: RepFaceState) -> list[Any]:
    return [
        *(config.adaptive, config.protect_classes, config.tau is not None, config.num_auxiliary),
        *(config.alpha, config.tau or 0.0, config.beta, config.chance_top1_rate, config.initial_scale),
        *(state.calls, *describe_view(state.scale), *describe_view(state.margin)),
        *(state.top1_rate, state.correcting, state.progress, state.averages, state.class_rates),
    ]


def _describe_input(inputs: RepFaceInput) -> list[Any]:
    labels = inputs.labels
    return [labels.shape[0], labels, inputs.target_cosine, inputs.nearest_cosine, inputs.schedule.is_correcting]


def compute_schedule(state: RepFaceState, config: RepFaceConfig, labels: Tensor, indices: Tensor | None) -> Schedule:
    new_empty, start = state.top1_rate.new_empty, config.correction_start
    schedule = Schedule(new_empty((), dtype=torch.bool), *((new_empty(()), new_empty(())) if config.adaptive else ()))
    fields = [*_describe_rule(config, state), start == "auto", -1 if start in ("auto", None) else start]
    fields += [labels.shape[0], state.num_samples, labels, indices, *schedule]
    if not _COMPUTE_SCHEDULE.launch(labels.device, 1, 0, fields) and indices is not None:
        check_range("indices", indices, state.num_samples, labels < 0)
    return schedule


def look_up_state(inputs: RepFaceInput, state: RepFaceState, config: RepFaceConfig) -> StateLookup:
    x, batch_size = inputs.x_normalized, inputs.labels.shape[0]
    bank_fields: list[Any] = [None, None, None, None, 0, 0, 0]
    if inputs.indices is not None and state.bank is not None:
        bank_fields = [*state.bank, *state.bank.classes.shape]
    num_slots = bank_fields[-1]
    lookup = StateLookup(
        auxiliary_cosines=x.new_empty(config.num_auxiliary),
        values=x.new_empty((SOFT_PROBABILITIES + num_slots, batch_size)),
        soft_classes=inputs.labels.new_empty((num_slots, batch_size)) if num_slots else None,
    )
    fields = [*_describe_input(inputs), inputs.nearest_class, inputs.indices, x]
    fields += [*describe_centers(inputs.weight, inputs.sub_centers, state.class_start), *inputs.rng]
    fields += [inputs.num_classes, config.num_auxiliary, state.class_rates, *bank_fields, *lookup]
    _LOOK_UP_STATE.launch(x.device, count_sample_tasks(batch_size) + config.num_auxiliary, batch_size**2 // 16, fields)
    return lookup


def apply_rule(inputs: RepFaceInput, lookup: StateLookup, state: RepFaceState, config: RepFaceConfig) -> RepFaceOutput:
    values, batch_size = lookup.values, inputs.labels.shape[0]
    out = RepFaceOutput(
        values.new_empty((CATEGORY + 1, batch_size)), values.new_empty(()), torch.empty_like(state.averages)
    )
    fields = [*_describe_rule(config, state), *_describe_input(inputs), state.class_start, state.class_rates.shape[0]]
    fields += [inputs.schedule.scale, lookup.auxiliary_cosines, values, *out]
    _APPLY_RULE.launch(values.device, count_sample_tasks(batch_size) + 1, batch_size**2 // 16, fields)
    return out
