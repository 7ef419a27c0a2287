"""A run that resumes after an upgrade must get the same batches. Commit 1f24c61 computed the hashes in this file."""

import hashlib
from dataclasses import astuple

import pytest

from bertmill.data.examples.sampler import ShuffleBuffers

PINNED_HASHES = {
    "objective=mlm_nsp": "b4f13b29904ae866",
    "objective=mlm_nsp objective.masking=word": "1074fa934c4ec9a8",
    "objective=mlm_nsp objective.masking=span": "63ffc383b38a1168",
    "objective=mlm objective.mask_rate=0.4 objective.final_mask_rate=0.1 seed=7": "7a40a4af1462ccd7",
    "objective=mlm objective.masking=word objective.masked_share=0.5": "52ccea25f349db3d",
    "objective=causal model=gru": "2f8297f34b311708",
    "objective=mlm_nsp corpus.weights=[5,3,1]": "50f6d6a20f276a96",
    "objective=mlm_nsp objective.masking=span corpus.weights=[0,1,0]": "74b31b7c9e06ad63",
    "objective=mlm_nsp objective.masking=word corpus.weights=[0,0,1]": "eb3c6735769d595d",
}


def iter_requests(dataset):
    """Yield streams and example indices: small and large batches at the boundaries of buffers and of epochs."""
    stream, _ = dataset.get_train_batch(1)
    epoch_size = stream.example_count
    buffer_size = epoch_size // ShuffleBuffers(epoch_size).buffer_count
    for boundary in (buffer_size, 2 * buffer_size, epoch_size, 10**12):
        # The segments of the small batch are read one by one, and the large batch loads all tokens of its buffers.
        yield stream, range(boundary - 10, boundary + 10)
        if boundary == buffer_size:
            yield stream, range(boundary, boundary + 700)
    yield dataset.get_train_batch(1)
    yield dataset.get_validation_batch()
    yield from dataset.get_validation_batches_by_source().values()


@pytest.mark.parametrize("overrides", PINNED_HASHES)
def test_batches_and_counts_match_pinned_hash(make_synthetic_dataset, overrides):
    digest = hashlib.sha256()
    for stream, example_indices in iter_requests(make_synthetic_dataset(*overrides.split())):
        for array in astuple(stream.collate_examples(example_indices)):
            digest.update(array.dtype.str.encode() + array.tobytes())
        digest.update(repr(astuple(stream.count_targets(example_indices))).encode())
    assert digest.hexdigest()[:16] == PINNED_HASHES[overrides]
