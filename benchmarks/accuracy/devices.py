"""The `--device` option of the accuracy benchmark's commands."""

import argparse
import time

import torch


def _parse_device(text: str) -> torch.device:
    try:
        return torch.device(text)
    except RuntimeError as error:
        raise argparse.ArgumentTypeError(f"expected a PyTorch device such as cpu or cuda:0, got {text!r}") from error


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_parse_device, default="cpu", help="a PyTorch device; default: %(default)s")


def require_device(device: torch.device) -> None:
    """Exit with an error message unless a tensor can be allocated on `device` and copied to the host."""
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # the type depends on the device and the build
        raise SystemExit(f"error: --device {device} is not available: {str(error).splitlines()[0]}") from error


def read_clock(device: torch.device) -> float:
    """Return the process time for the CPU, or the wall-clock time after synchronizing an accelerator, in seconds."""
    if device.type == "cpu":
        return time.process_time()
    torch.accelerator.synchronize(device)
    return time.perf_counter()
