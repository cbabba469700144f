"""Runs the tests on the GPU if there is one, and otherwise on the CPU with Triton's interpreter."""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

from tests.interpreter import speed_up_interpreter

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.explicit, Phase.generate],  # shrinking takes many minutes in the interpreter
)
settings.load_profile("seeded")
# By default Hypothesis also draws literals from the imported modules, which makes examples depend on the test order.
providers._get_local_constants = Constants


def pytest_configure(config):
    """Propagates the `error:` warning filters to subprocesses, including distributed ranks."""
    filters = [entry for entry in config.getini("filterwarnings") if entry.startswith("error:")]
    os.environ["PYTHONWARNINGS"] = ",".join(filter(None, [os.environ.get("PYTHONWARNINGS"), *filters]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def h100(monkeypatch):
    """Makes the Triton backend select the tiles and grids of an H100."""
    from fastloss.ops.margin_softmax.triton import config

    monkeypatch.setattr(config, "get_device_properties", lambda device: config.DeviceProperties(90, 132))


@pytest.fixture(autouse=True)
def _set_seed():
    """No test may depend on the value of this seed. Set FASTLOSS_TEST_SEED to use another."""
    torch.manual_seed(int(os.environ.get("FASTLOSS_TEST_SEED", 0)))


@pytest.fixture(scope="session", autouse=True)
def _speed_up_interpreter():
    speed_up_interpreter()
