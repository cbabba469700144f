"""Sweeps shapes, layouts and dtypes through a library: python -m tests.native.sanitizer_sweep KERNELS LIBRARY

Each tensor's memory ends at its last element, so that AddressSanitizer sees any access past it.
"""

import ctypes
import itertools
import sys

import torch

import fastloss
from benchmarks.row_cases import build_ontology
from fastloss.checks import FLOATS, INTEGERS, NUMBERS
from fastloss.native import calls, per_sample
from tests.heads import MARGINS
from tests.native.loss_cases import LOSS_NAMES, compute_loss_and_grad, copy_with_layout, make_loss_case
from tests.rules.reference import make_mixed_rules

SHAPES = [(0, 3), (1, 1), (2, 3), (3, 7), (17, 8), (7, 15), (16, 16), (15, 17), (33, 33), (3, 70), (530, 31)]
LAYOUTS = ["contiguous", "reversed", "every second", "every third", "one row", "one column"]
HEAD_DTYPES = [torch.float32, torch.float16, torch.bfloat16]
EXTREMES = [torch.nan, -torch.nan, torch.inf, -torch.inf, 6e4, -6e4, 0.0, -0.0]


def draw_choice(choices):
    return sorted(choices, key=str)[torch.randint(len(choices), ())]


def sweep_row_losses(library):
    calls.LOADER.try_load = lambda: library
    for loss_name, shape in itertools.product(LOSS_NAMES, SHAPES):
        logits, loss = make_loss_case(loss_name, *shape, "cpu")
        logits.view(-1)[::5] = torch.tensor(EXTREMES)[torch.randint(len(EXTREMES), logits.view(-1)[::5].shape)]
        for layout, precision in itertools.product(LAYOUTS, sorted(FLOATS, key=str)):
            options = {"reduction": draw_choice(calls.REDUCTION_CODES), "backend": "native"}
            for name, tensor in loss.keywords.items():
                if isinstance(tensor, torch.Tensor):
                    dtype = draw_choice(INTEGERS if name == "labels" else NUMBERS)
                    if name == "labels" and not dtype.is_signed:
                        tensor = tensor.clamp(min=0)
                    options[name] = copy_with_layout(
                        (tensor if dtype in FLOATS else tensor.nan_to_num()).to(dtype), layout
                    )
            compute_loss_and_grad(loss, copy_with_layout(logits.to(precision), layout), **options)

    for loss_name, invalid_target in itertools.product(LOSS_NAMES, (-1, 8, 2**63 - 1, -(2**63))):
        logits, loss = make_loss_case(loss_name, 3, 7, "cpu")
        name = "targets" if loss_name == "lcp" else "labels"
        try:
            loss(logits, **{name: torch.full_like(loss.keywords[name], invalid_target)}, backend="native")
        except ValueError:
            continue
        raise AssertionError(f"{loss_name} accepted {invalid_target}")

    for rules, num_rows in itertools.product((make_mixed_rules(), build_ontology(300)), (0, 1, 30)):
        logits = torch.randn(num_rows, rules.num_attributes)
        logits.view(-1)[::50], logits.view(-1)[1::70] = torch.inf, -torch.inf
        for layout in LAYOUTS:
            strided_logits = copy_with_layout(logits.to(draw_choice(FLOATS)), layout)
            assert not rules.check(rules.decode(strided_logits)).any()
            rules.compensate(strided_logits)


def sweep_per_sample_kernels(library):
    per_sample.load_softmax_library = lambda: library
    shapes = [(0, 3, 4), (1, 2, 1), (7, 5, 9), (130, 40, 17)]
    for (batch_size, num_classes, embedding_size), margin_type in itertools.product(shapes, MARGINS.values()):
        options = {"sub_centers": draw_choice([1, 3]), "sample_rate": draw_choice([0.5, 1.0]), "margin": margin_type()}
        options |= {"compute_dtype": draw_choice([None, torch.bfloat16]), "backend": "native"}
        for head in (
            fastloss.MarginSoftmaxLoss(num_classes, embedding_size, **options),
            fastloss.RepFaceLoss(num_classes, embedding_size, num_samples=9, correction_start=0, **options),
        ):
            for value in (1.0, draw_choice(EXTREMES)):
                embeddings, labels = torch.randn(batch_size, embedding_size), torch.randint(num_classes, (batch_size,))
                embeddings[::3, 0], labels[1::4] = value, -100
                embeddings = copy_with_layout(embeddings.to(draw_choice(HEAD_DTYPES)), draw_choice(LAYOUTS))
                head(embeddings.requires_grad_(), labels, indices=torch.randint(9, (batch_size,))).backward()


if __name__ == "__main__":
    torch.manual_seed(0)
    {"row_losses": sweep_row_losses, "per_sample": sweep_per_sample_kernels}[sys.argv[1]](ctypes.CDLL(sys.argv[2]))
