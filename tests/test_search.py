import functools

import pytest
import torch
import torch.nn.functional as F

from fastloss import search, search_gallery


@pytest.fixture(params=[False, True], ids=["one_chunk", "many_chunks"])
def _chunks(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(search, "QUERY_BATCH_SIZE", 17)
        monkeypatch.setattr(search, "MAX_VIEW_ELEMENTS", 40 * 333)


@pytest.mark.usefixtures("_chunks")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
@pytest.mark.parametrize(("query_count", "k"), [(0, 3), (1, 1), (2, 5), (3, 400), (5, 5), (50, 1000), (1100, 5)])
def test_search_gallery_matches_topk(query_count, k, dtype, device):
    queries, gallery = torch.randn(query_count, 40, device=device), torch.randn(1000, 40, device=device).to(dtype)
    with torch.autocast(device.type):
        cosines, indices = search_gallery(queries, gallery, k)
    expected = F.normalize(queries.double()) @ F.normalize(gallery.double()).T
    assert cosines.dtype == torch.promote_types(dtype, torch.float32)
    torch.testing.assert_close(cosines.double(), expected.topk(k).values, atol=1e-6, rtol=0)
    torch.testing.assert_close(cosines.double(), expected.gather(1, indices), atol=1e-6, rtol=0)
    assert (indices.sort().values.diff() > 0).all()


@pytest.mark.usefixtures("_chunks")
@pytest.mark.parametrize("query_count", [1, 20, 70])
def test_search_gallery_zero_vectors_have_zero_cosines(query_count):
    gallery = -torch.rand(1000, 40)
    gallery[700] = 0
    cosines, indices = search_gallery(torch.rand(query_count, 40), gallery, 1)
    assert (cosines == 0).all() and (indices == 700).all()
    assert (search_gallery(torch.zeros(query_count, 40), gallery, 3)[0] == 0).all()


@pytest.mark.usefixtures("_chunks")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("query_count", [1, 20, 70])
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_search_gallery_rejects_non_finite_rows(value, query_count, dtype, device):
    queries, gallery = torch.randn(query_count, 40), torch.randn(1000, 40, dtype=dtype, device=device)
    gallery[777, 3] = value
    with pytest.raises(ValueError, match=r"gallery\[777\] contains NaN or infinity"):
        search_gallery(queries, gallery, 1)
    with pytest.raises(ValueError, match=r"queries\[777\] contains NaN or infinity"):
        search_gallery(gallery, queries, 1)


@pytest.mark.parametrize(
    ("query_shape", "gallery_shape", "k", "message"),
    [
        ((2, 4), (5, 4), 6, "k must be at most the gallery size, 5, got 6"),
        ((2, 4), (5, 4), 0, "k must be at least 1"),
        ((2, 4), (0, 4), 1, "gallery is empty"),
        ((2, 4), (5, 3), 1, "same embedding_size, got 4 and 3"),
        ((4,), (5, 4), 1, r"queries must have the shape \[rows, embedding_size\], got \[4\]"),
    ],
)
def test_search_gallery_rejects_invalid_input(query_shape, gallery_shape, k, message):
    with pytest.raises(ValueError, match=message):
        search_gallery(torch.ones(query_shape), torch.ones(gallery_shape), k)


def make_vectors(kind, row_count, embedding_size):
    vectors = torch.randn(row_count, embedding_size)
    match kind:
        case "heavy_tailed":
            return vectors**5
        case "sparse":
            return vectors * (torch.rand_like(vectors) < 0.05)
        case "crowded":
            return vectors + 20
        case "positive":
            return vectors.abs() * (torch.rand_like(vectors) < 0.5)
        case "binary":
            return vectors.sign()
        case _:
            return vectors


@pytest.mark.parametrize(("embedding_size", "num_threads"), [(5, 1), (128, 3), (300, 1)])
@pytest.mark.parametrize("kind", ["normal", "heavy_tailed", "sparse", "crowded", "positive", "binary"])
def test_search_gallery_prefilter_keeps_top_rows(kind, embedding_size, num_threads, request):
    """With 64 queries or more and 512 gallery rows for each result, the kernel first bounds the cosines in 8 bits."""
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(num_threads)
    queries, gallery = make_vectors(kind, 75, embedding_size), make_vectors(kind, 4001, embedding_size)
    gallery[-40:] = 3 * queries[:40]  # the largest integer sums
    cosines, indices = search_gallery(queries, gallery, 2)
    expected = F.normalize(queries.double()) @ F.normalize(gallery.double()).T
    torch.testing.assert_close(cosines.double(), expected.topk(2).values, atol=1e-6, rtol=0)
    torch.testing.assert_close(cosines.double(), expected.gather(1, indices), atol=1e-6, rtol=0)
