"""Builds sentence pairs for next sentence prediction (NSP) whose label can be predicted only from their content.

Every window starts as a true pair. Windows from different documents are matched if they have the same surface features
and the same length of segment B, and half of the matches swap their B segments. Length, language and punctuation thus
have the same distribution under both labels, and an epoch still contains every token once.
"""

import numpy as np

from bertmill.data.examples.sorting import argsort_hashes
from bertmill.runtime.hashing import hash_keys, sample_integers

IS_NEXT = 0
NOT_NEXT = 1
IGNORE_INDEX = -100  # The label that the loss ignores, as in PyTorch and transformers.


def swap_segments(windows: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return for each of `windows` the index of the window that supplies its segment B, and its NSP label.

    A window without a match keeps its segment B and gets the label IGNORE_INDEX.
    """
    left_indices, right_indices = _match_windows(windows, seed)
    match_order = argsort_hashes(hash_keys(seed, 2, np.arange(len(left_indices))))
    is_swapped = (match_order & 1) == sample_integers(2, seed, 3)

    match_labels = np.where(is_swapped, NOT_NEXT, IS_NEXT)
    labels = np.full(len(windows), IGNORE_INDEX)
    labels[left_indices] = match_labels
    labels[right_indices] = match_labels

    swapped_matches = np.flatnonzero(is_swapped)
    left_indices = left_indices[swapped_matches]
    right_indices = right_indices[swapped_matches]
    segment_b_indices = np.arange(len(windows))
    segment_b_indices[left_indices] = right_indices
    segment_b_indices[right_indices] = left_indices
    return segment_b_indices, labels


def _match_windows(windows: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return two arrays of indices into `windows`, in which corresponding elements can swap their B segments."""
    segment_b_lengths = windows["length"][:, 1].astype(np.int64)
    pair_indices = np.flatnonzero(segment_b_lengths > 0)
    group_keys = (segment_b_lengths * 256 + windows["look"])[pair_indices]
    document_ids = windows["document"].copy()[pair_indices]
    document_ranks = _rank_documents(document_ids, seed)
    document_count = document_ranks.max(initial=0) + 1
    order = argsort_hashes(hash_keys(seed, 0, pair_indices), group_keys * document_count + document_ranks)

    # Each group is now sorted by document, so matching its first half with its second half joins different documents.
    group_starts, group_sizes = _find_runs(group_keys[order])
    match_counts = group_sizes // 2
    first_match_indices = np.cumsum(match_counts) - match_counts
    left_positions = np.arange(match_counts.sum()) + np.repeat(group_starts - first_match_indices, match_counts)
    right_positions = left_positions + np.repeat(group_sizes - match_counts, match_counts)
    left_indices = order[left_positions]
    right_indices = order[right_positions]
    is_cross_document = document_ids[left_indices] != document_ids[right_indices]
    return pair_indices[left_indices[is_cross_document]], pair_indices[right_indices[is_cross_document]]


def _rank_documents(document_ids: np.ndarray, seed: int) -> np.ndarray:
    """Return for each of `document_ids` the index of its document in a random order of the distinct documents."""
    # The windows of a document are mostly consecutive, so there are far fewer runs to hash and sort than windows.
    run_starts, run_lengths = _find_runs(document_ids)
    _, run_ranks = np.unique(hash_keys(seed, 1, document_ids[run_starts]), return_inverse=True)
    return np.repeat(run_ranks, run_lengths)


def _find_runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the length of each run of equal consecutive `values`."""
    is_run_start = np.ones(len(values), bool)
    is_run_start[1:] = values[1:] != values[:-1]
    run_starts = np.flatnonzero(is_run_start)
    return run_starts, np.diff(run_starts, append=len(values))
