"""A head with every kind of running state, with data and a training loop for it."""

import torch

import fastloss

NUM_CLASSES, EMBEDDING_SIZE, NUM_SAMPLES = 10, 16, 100


def build_head(num_classes=NUM_CLASSES, num_samples=NUM_SAMPLES, **options):
    options = {"correction_start": 2, "margin": fastloss.AdaFace(), "scale": 20.0} | options
    return fastloss.RepFaceLoss(num_classes, EMBEDDING_SIZE, num_samples=num_samples, **options)


def make_data():
    """Fixed embeddings and labels. A fifth of the labels are wrong."""
    generator, true_labels = torch.Generator().manual_seed(0), torch.arange(NUM_SAMPLES) % NUM_CLASSES
    noise = torch.randn(NUM_SAMPLES, EMBEDDING_SIZE, generator=generator)
    embeddings = 4 * torch.eye(NUM_CLASSES, EMBEDDING_SIZE)[true_labels] + 0.3 * noise
    return embeddings, torch.where(torch.arange(NUM_SAMPLES) % 25 >= 20, (true_labels + 3) % NUM_CLASSES, true_labels)


def train_head(head, step_count=12, after_step=lambda step: None):
    """Each step uses a different batch, so that the memory bank changes."""
    (embeddings, labels), optimizer = make_data(), torch.optim.SGD(head.parameters(), 0.1)
    for step in range(step_count):
        indices = (torch.arange(30) + 13 * step) % NUM_SAMPLES
        optimizer.zero_grad()
        head(embeddings[indices], labels[indices], indices=indices).backward()
        optimizer.step()
        after_step(step)
    return head


def assert_heads_equal(actual, expected):
    """The heads have identical state dicts, and identical losses in the next training call."""
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    losses = [head.train()(*make_data(), indices=torch.arange(NUM_SAMPLES)) for head in (actual, expected)]
    assert torch.equal(*losses)


def assert_state_is_reset(head):
    initial_state = build_head(head.num_classes, head.num_samples).state_dict()
    for key, value in head.state_dict().items():
        assert key in ("weight", "seed") or torch.equal(value, initial_state[key]), key


def assert_suspect_labels_match_data(head):
    """`suspects` either raises or reports each sample with its label in the data, never with an averaged one."""
    try:
        suspects = head.suspects(-2)
    except RuntimeError:
        return
    assert torch.equal(suspects.labels, make_data()[1][suspects.indices])
