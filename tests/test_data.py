import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from fastloss import IndexedDataset


def test_indexed_dataset_shuffled_batches_contain_indices():
    values = torch.arange(10) * 7
    dataset = IndexedDataset(TensorDataset(values, -values))
    seen_indices = []
    for inputs, targets, indices in DataLoader(dataset, batch_size=4, shuffle=True):
        assert indices.dtype == torch.int64
        assert torch.equal(inputs, values[indices])
        assert torch.equal(targets, -inputs)
        seen_indices += indices.tolist()
    assert sorted(seen_indices) == list(range(10))


@pytest.mark.parametrize(
    ("sample", "expected"),
    [(("x", 5), ("x", 5, 1)), (["x", 5], ("x", 5, 1)), ({"x": 5}, {"x": 5, "indices": 1}), ("xy", ("xy", 1))],
)
def test_indexed_dataset_sample_types(sample, expected):
    dataset = IndexedDataset([None, sample])
    assert dataset[1] == dataset[-1] == dataset[torch.tensor(1)] == expected
    assert dataset.dataset[1] != expected


def test_indexed_dataset_iterates_subset_with_local_indices():
    assert list(IndexedDataset(Subset("abcdef", [5, 2]))) == [("f", 0), ("c", 1)]


def test_indexed_dataset_uses_batched_reads():
    class BatchedDataset(list):
        def __getitems__(self, indices):
            return [len(indices)] * len(indices)

    batch_sizes, indices = next(iter(DataLoader(IndexedDataset(BatchedDataset("abc")), batch_size=3)))
    assert (batch_sizes.tolist(), indices.tolist()) == ([3, 3, 3], [0, 1, 2])


def test_indexed_dataset_existing_key_raises():
    with pytest.raises(ValueError, match="already has the key 'indices'"):
        IndexedDataset([{"indices": 9}])[0]
    assert IndexedDataset([{"indices": 9}], key="row")[0] == {"indices": 9, "row": 0}


class SizedIterableDataset(IterableDataset):
    def __iter__(self):
        yield 1

    def __len__(self):
        return 1


@pytest.mark.parametrize("dataset", [SizedIterableDataset(), iter([1])])
def test_indexed_dataset_iterable_dataset_raises(dataset):
    with pytest.raises(TypeError, match="map-style"):
        IndexedDataset(dataset)
