"""Sorts indices by 64-bit hashes. Every rank does so three times for each shuffle buffer."""

import numpy as np


def argsort_hashes(hashes: np.ndarray, group_keys: np.ndarray | None = None) -> np.ndarray:
    """Return `np.argsort(hashes)`, or with the nonnegative `group_keys`, `np.lexsort((hashes, group_keys))`.

    NumPy sorts values several times faster than indices. Therefore each element's group key, the high bits of its hash
    and its index are packed into one uint64. The few elements that need the remaining bits are then sorted again.
    """
    index_bits = max(len(hashes) - 1, 0).bit_length()
    index_mask = np.uint64(2**index_bits - 1)
    packed_keys = hashes
    if group_keys is not None:
        group_bits = int(group_keys.max(initial=1)).bit_length()
        packed_keys = group_keys.astype(np.uint64) << (64 - group_bits)
        packed_keys |= hashes >> group_bits
    packed_keys = packed_keys & ~index_mask
    packed_keys |= np.arange(len(hashes), dtype=np.uint64)
    packed_keys.sort()
    order = (packed_keys & index_mask).view(np.int64)

    tie_positions = np.flatnonzero((packed_keys[1:] ^ packed_keys[:-1]) <= index_mask)
    if len(tie_positions):
        tie_positions = np.union1d(tie_positions, tie_positions + 1)
        tied_indices = order[tie_positions]
        full_keys = [keys[tied_indices] for keys in (hashes, group_keys) if keys is not None]
        order[tie_positions] = tied_indices[np.lexsort(full_keys)]
    return order
