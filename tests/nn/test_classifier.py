"""`classifier()` returns a module that computes the head's cosines, and whose exports do not depend on fastloss."""

import subprocess
import sys
import zipfile

import pytest
import torch
import torch.distributed as dist

import fastloss
from tests.ranks import run_ranks


@pytest.mark.parametrize("sub_centers", [1, 3])
def test_classifier_aliases_weight_and_propagates_gradients(device, sub_centers):
    head = fastloss.MarginSoftmaxLoss(20, 8, margin=fastloss.CosFace(0), sub_centers=sub_centers, device=device)
    classifier, labels = head.classifier(), torch.arange(5, device=device)
    assert [parameter is head.weight for parameter in classifier.parameters()] == [True]
    embeddings = torch.randn(5, 8, device=device, requires_grad=True)
    losses = torch.nn.functional.cross_entropy(64 * classifier(embeddings), labels), head(embeddings, labels)
    actual, expected = ([loss, *torch.autograd.grad(loss, [embeddings, head.weight])] for loss in losses)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_classifier_with_zero_and_large_embeddings_in_fp16(device):
    classifier = fastloss.MarginSoftmaxLoss(20, 8, device=device).classifier().half()
    zero, normal_norm, large_norm = classifier(torch.tensor([0, 1, 3e4], device=device).half()[:, None].expand(3, 8))
    assert not zero.any() and normal_norm.any()
    torch.testing.assert_close(large_norm, normal_norm)


@pytest.mark.filterwarnings("ignore")
def test_classifier_exports_with_dynamic_batch_and_loads_without_fastloss(tmp_path):
    head = fastloss.RepFaceLoss(20, 8, sub_centers=2)
    classifier, example, embeddings = head.classifier().eval(), (torch.randn(3, 8),), torch.randn(11, 8)
    shapes = ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(classifier, example, dynamic_shapes=shapes), tmp_path / "exported.pt2")
    torch.save(classifier, tmp_path / "pickled.pt")
    torch.save((embeddings, head.predict(embeddings)), tmp_path / "expected.pt")

    program = """if True:
        import sys; sys.modules["fastloss"] = None
        import torch
        embeddings, expected = torch.load("expected.pt")
        for model in (torch.export.load("exported.pt2").module(), torch.load("pickled.pt", weights_only=False)):
            torch.testing.assert_close(tuple(model(embeddings).topk(1)), expected)"""
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.filterwarnings("ignore")
def test_classifier_exports_to_onnx_with_dynamic_batch(tmp_path):
    head, embeddings, path = fastloss.RepFaceLoss(20, 8, sub_centers=2), torch.randn(11, 8), tmp_path / "model.onnx"
    shapes = ({0: torch.export.Dim("batch")},)
    torch.onnx.export(head.classifier().eval(), (torch.randn(3, 8),), path, dynamic_shapes=shapes, external_data=False)

    onnxruntime = pytest.importorskip("onnxruntime")  # it has no build for Python 3.15
    (cosines,) = onnxruntime.InferenceSession(path).run(None, {"embeddings": embeddings.numpy()})
    assert cosines.argmax(1).tolist() == head.predict(embeddings)[1][:, 0].tolist()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_classifier_traces_without_fastloss(tmp_path):
    classifier, embeddings = fastloss.RepFaceLoss(20, 8, sub_centers=2).classifier(), torch.randn(11, 8)
    torch.jit.trace(classifier, embeddings[:3]).save(tmp_path / "traced.pt")
    with zipfile.ZipFile(tmp_path / "traced.pt") as archive:
        assert not any("fastloss" in name for name in archive.namelist())
    torch.testing.assert_close(torch.jit.load(tmp_path / "traced.pt")(embeddings), classifier(embeddings))


def test_classifier_raises_for_sharded_head():
    def run_rank():
        with pytest.raises(RuntimeError, match="without process_group"):
            fastloss.MarginSoftmaxLoss(20, 8, process_group=dist.group.WORLD).classifier()

    run_ranks(2, run_rank)
