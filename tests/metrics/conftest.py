import pytest

from fastloss.ops import cosines


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    """Makes a few hundred rows span several blocks and panels."""
    monkeypatch.setattr(cosines, "CPU_BLOCK_SIZE", 70)
    monkeypatch.setattr(cosines, "GPU_BLOCK_SIZE", 70)
    monkeypatch.setattr(cosines, "MAX_PANEL_BYTES", 20_000)
