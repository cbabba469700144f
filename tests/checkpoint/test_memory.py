"""A load fills the head's own tensors, one chunk at a time, and only after it has verified the checkpoint."""

import json
import zlib

import pytest
import torch

import fastloss
from fastloss.checkpoint import CheckpointError, sharded_tensors, state
from tests.heads import assert_same_state, copy_state, make_batch


def build_head(device, **options):
    head = fastloss.RepFaceLoss(50, 8, num_samples=70, correction_start=0, device=device, **options)
    head(*make_batch(head, 20), indices=torch.randperm(70, device=device)[:20])
    return head


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_load_allocates_no_copy_of_weight_or_bank(tmp_path, monkeypatch, device, dtype):
    saved, head, read_keys = build_head(device), build_head(device, dtype=dtype), []
    fastloss.checkpoint.save(tmp_path, saved)
    addresses = {f"head.{key}": head.state_dict()[key].data_ptr() for key in head.get_sharded_layout()}

    def check_and_read(shards, reader):
        assert all(shard.tensor.data_ptr() == addresses[key] for key, shard in shards.items())
        read_keys.extend(shards)
        sharded_tensors.read_shards(shards, reader)

    monkeypatch.setattr(sharded_tensors, "CHUNK_BYTES", 100)
    monkeypatch.setattr(state, "read_shards", check_and_read)
    fastloss.checkpoint.load(tmp_path, head)
    assert set(read_keys) == addresses.keys()
    assert_same_state(head.state_dict(), saved.state_dict() | {"weight": saved.weight.detach().to(dtype)})


def test_load_changes_nothing_if_last_tensor_is_incomplete_despite_valid_checksums(tmp_path, device):
    fastloss.checkpoint.save(tmp_path, build_head(device))
    (path,), manifest = tmp_path.glob("save-*/rows-0.bin"), json.loads((tmp_path / "manifest.json").read_text())
    path.write_bytes(data := path.read_bytes()[:-4])
    manifest["files"][path.name] = {"bytes": len(data), "crc32": zlib.crc32(data)}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    expected = copy_state(head := build_head(device))
    with pytest.raises(CheckpointError, match=r"rows of .* are missing"):
        fastloss.checkpoint.load(tmp_path, head)
    assert_same_state(head.state_dict(), expected)
