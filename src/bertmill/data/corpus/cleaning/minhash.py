"""MinHash signatures with FineWeb's parameters: shingles of 5 words, and 14 bands of 8 hashes.

Two documents with a Jaccard similarity of s share a band with probability 1 - (1 - s^8)^14, which is 5% at 0.5, 56% at
0.7, 92% at 0.8 and 99.96% at 0.9.
"""

import numpy as np

from bertmill.data.corpus.cleaning.document import Document, hash_ngrams
from bertmill.runtime.hashing import hash_keys

BAND_COUNT = 14
_BAND_SIZE = 8
_SHINGLE_WORDS = 5
SIGNATURE_SIZE = BAND_COUNT * _BAND_SIZE
# A sketch has two bit planes, each in two 64-bit words.
SKETCH_SHAPE = (2, 2)

# The permuted shingles of one chunk fit in the L2 cache.
_SHINGLE_CHUNK_SIZE = 1024
# Multiplying by an odd number permutes the 32-bit integers.
_MULTIPLIERS = (hash_keys(np.arange(SIGNATURE_SIZE)) | 1).astype(np.uint32)[:, None]


def compute_signature(document: Document) -> np.ndarray:
    """Return the minimum of each of `SIGNATURE_SIZE` hash functions over the shingles of `document`.

    Shingles ignore case and punctuation, unless the document has nothing else. A shorter document is one shingle.
    """
    word_hashes = document.tokens["folded_hash"]
    if document.word_count:
        word_hashes = word_hashes[document.tokens["is_word"]]
    shingles = (hash_ngrams(word_hashes, min(_SHINGLE_WORDS, len(word_hashes))) >> 32).astype(np.uint32)
    chunks = (shingles[start : start + _SHINGLE_CHUNK_SIZE] for start in range(0, len(shingles), _SHINGLE_CHUNK_SIZE))
    return np.minimum.reduce([(_MULTIPLIERS * chunk).min(axis=1) for chunk in chunks])


def hash_bands(signatures: np.ndarray) -> np.ndarray:
    """Return an array of shape (`BAND_COUNT`, document count) for `signatures`, which has one row per document."""
    return hash_keys(*signatures.reshape(-1, BAND_COUNT, _BAND_SIZE).T)


def compute_sketches(signatures: np.ndarray) -> np.ndarray:
    """Return an array of `SKETCH_SHAPE` for each of `signatures`, with two bits of each hash (Li and König, 2010)."""
    # The lowest bit of a product is the same for all multipliers, so it is not used.
    bit_planes = np.stack([signatures & 0x100, signatures & 0x200], axis=1)
    padded_planes = np.pad(bit_planes > 0, [(0, 0), (0, 0), (0, 128 - SIGNATURE_SIZE)])
    return np.packbits(padded_planes, axis=-1).view(np.uint64)


def estimate_similarity(sketches: np.ndarray, other_sketches: np.ndarray) -> np.ndarray:
    """Return the estimated Jaccard similarity of each pair of rows."""
    differing_bits = sketches ^ other_sketches
    mismatch_counts = np.bitwise_count(differing_bits[:, 0] | differing_bits[:, 1]).sum(axis=1)
    # Two different hashes have the same two bits with probability 1/4.
    return 1 - mismatch_counts / (0.75 * SIGNATURE_SIZE)
