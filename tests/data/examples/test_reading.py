"""Tests of what the loader reads from disk, and in which thread and process."""

import multiprocessing
import os
import shutil
import threading
from dataclasses import astuple
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bertmill.data.examples.sampler import EpochSampler, ShuffleBuffers
from bertmill.data.examples.sorting import argsort_hashes
from bertmill.data.examples.store import ShardRanges, WindowStore
from bertmill.data.examples.windows import WINDOW_DTYPE
from bertmill.runtime.errors import UserError

TIMEOUT_SECONDS = 60
# Hashes that differ only in their high bits, only in their low bits, or not at all.
HASHES = st.tuples(st.integers(0, 3), st.integers(0, 300)).map(lambda parts: parts[0] << 62 | parts[1])


@pytest.fixture
def token_read_sizes(synthetic_directories, monkeypatch):
    """Return a list that receives the number of bytes of each read from the token store in the main thread."""
    sizes = []
    preadv = os.preadv
    token_inodes = {path.stat().st_ino for path in synthetic_directories["tokens"].rglob("*.npy")}

    def record_read(descriptor, buffers, offset):
        size = preadv(descriptor, buffers, offset)
        if os.fstat(descriptor).st_ino in token_inodes and threading.current_thread() is threading.main_thread():
            sizes.append(size)
        return size

    monkeypatch.setattr(os, "preadv", record_read)
    return sizes


def open_stream(dataset):
    """Return the training stream of `dataset`, and for each shuffle buffer the index of an example near its start."""
    stream, _ = dataset.get_train_batch(1)
    buffer_count = ShuffleBuffers(stream.example_count).buffer_count
    return stream, range(10, stream.example_count, stream.example_count // buffer_count)


def list_examples(stream, start, example_count=8):
    return list(stream.collate_examples(range(start, start + example_count)).iter_examples())


@given(st.lists(st.tuples(HASHES, st.sampled_from([0, 1, 2, 2**39])), max_size=100))
def test_argsort_hashes_matches_lexsort(rows):
    hashes, group_keys = np.array(rows, np.uint64).reshape(-1, 2).T
    assert np.array_equal(argsort_hashes(hashes), np.lexsort([hashes]))
    assert np.array_equal(argsort_hashes(hashes, group_keys.astype(np.int64)), np.lexsort([hashes, group_keys]))


def test_rank_reads_only_its_own_tokens(make_synthetic_dataset, token_read_sizes):
    stream, _ = open_stream(make_synthetic_dataset())
    stream.count_targets(range(16_384))
    input_ids = stream.get_unmasked_tokens(range(64, 128))
    vocabulary = make_synthetic_dataset().vocabulary
    text_token_count = np.isin(input_ids, [vocabulary.cls_token_id, vocabulary.sep_token_id], invert=True).sum()
    assert sum(token_read_sizes) == 2 * text_token_count


def test_sequential_reader_gets_tokens_from_prefetch_thread(make_synthetic_dataset, token_read_sizes):
    stream, buffer_starts = open_stream(make_synthetic_dataset())
    for start in buffer_starts[:2]:
        list_examples(stream, start, example_count=700)
    assert token_read_sizes
    token_read_sizes.clear()
    examples = list_examples(stream, buffer_starts[2])
    assert not token_read_sizes
    new_stream, _ = open_stream(make_synthetic_dataset())
    assert examples == list_examples(new_stream, buffer_starts[2])


@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning")
def test_forked_worker_does_not_wait_for_prefetch_thread_of_parent(make_synthetic_dataset, monkeypatch):
    reference_stream, buffer_starts = open_stream(make_synthetic_dataset())
    expected_examples = list_examples(reference_stream, buffer_starts[2])
    stream, _ = open_stream(make_synthetic_dataset())
    parent_pid = os.getpid()
    may_prefetch = threading.Event()
    read_buffer = EpochSampler._read_buffer

    def delay_prefetch(*arguments):
        if os.getpid() == parent_pid and threading.current_thread() is not threading.main_thread():
            may_prefetch.wait()
        return read_buffer(*arguments)

    def check_examples():
        assert list_examples(stream, buffer_starts[2]) == expected_examples

    monkeypatch.setattr(EpochSampler, "_read_buffer", delay_prefetch)
    worker = multiprocessing.get_context("fork").Process(target=check_examples, daemon=True)
    try:
        for start in buffer_starts[:2]:
            list_examples(stream, start)
        worker.start()
        worker.join(TIMEOUT_SECONDS)
    finally:
        may_prefetch.set()
    assert worker.exitcode == 0


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="requires procfs")
def test_loader_keeps_no_file_open_or_mapped(make_synthetic_dataset):
    dataset = make_synthetic_dataset("objective.masking=word")
    stream, _ = open_stream(dataset)
    list_examples(stream, 0)
    list_examples(stream, 0, example_count=700)
    open_paths = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    held_files = "\n".join([*open_paths, Path("/proc/self/maps").read_text()])
    assert not [directory for directory in dataset.directories.values() if f"{directory}/" in held_files]


def test_local_counts_sum_to_global_counts(make_synthetic_dataset):
    stream, _ = open_stream(make_synthetic_dataset("objective.masking=span"))
    local_counts = [stream.collate_examples(range(start, start + 250)).count_targets() for start in (0, 250, 500)]
    expected_counts = astuple(stream.count_targets(range(750)))
    assert tuple(np.sum([astuple(counts) for counts in local_counts], axis=0)) == expected_counts


def test_read_tokens_completes_short_reads(synthetic_directories, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda descriptor, buffers, offset: preadv(descriptor, [buffers[0][:3]], offset))
    store = WindowStore(synthetic_directories, "examples", "validation", source_index=None)
    tokens = store.read_tokens(ShardRanges(np.array([1]), np.array([13]), np.array([100])))
    expected_ids = np.load(synthetic_directories["tokens"] / "validation/000001.tokens.npy")[13:113]
    assert np.array_equal(tokens.token_ids[tokens.range_offsets[0] :][:100], expected_ids)


def test_read_tokens_reports_truncated_shard(synthetic_directories, tmp_path):
    shutil.copytree(synthetic_directories["tokens"] / "validation", tmp_path / "validation")
    os.truncate(tmp_path / "validation/000001.tokens.npy", 200)
    store = WindowStore(synthetic_directories | {"tokens": tmp_path}, "examples", "validation", source_index=None)
    with pytest.raises(UserError, match=r"000001\.tokens\.npy is truncated: expected at least 328 bytes"):
        store.read_tokens(ShardRanges(np.array([1]), np.array([0]), np.array([100])))


@pytest.mark.parametrize("dtype", [WINDOW_DTYPE, np.uint8, np.uint16, np.uint32])
def test_npy_header_size_does_not_depend_on_length(tmp_path, dtype):
    """The store takes the header size of every shard from the first. The large file is sparse."""
    open_memmap = np.lib.format.open_memmap
    offsets = {open_memmap(tmp_path / f"{length}.npy", "w+", dtype, (length,)).offset for length in (1, 10**7)}
    assert len(offsets) == 1
