"""Weight initializers that the architectures share, including token embeddings from co-occurrence counts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, normalize
from torch.overrides import TorchFunctionMode

INITIALIZER_RANGE = 0.02  # The standard deviation of the truncated normal distribution.

# A larger norm would pretrain slightly faster, but adapt slowly in fine-tuning. The LM head's gain compensates.
_WORD_VECTOR_NORM = 0.5
_RANDOM_EMBEDDING_FRACTION = 0.3  # This fraction of the random embedding is kept beside the word vector.
_MAX_PPMI_RANK = 256
_SUBSPACE_ITERATION_COUNT = 2
# Context counts are raised to this power, because PMI otherwise overweights rare contexts.
_CONTEXT_SMOOTHING = 0.75


@dataclass(frozen=True)
class CorpusStatistics:
    """The input of the data-dependent initializations, model.init=neighbours and model.init=vectors."""

    unigram_log_probabilities: Tensor  # [vocab_size]
    word_vectors: Tensor | None  # [vocab_size, embedding_size], of about unit norm, under model.init=vectors.


class skip_init(TorchFunctionMode):
    """Within this context, modules skip torch's default initialization, which takes seconds and is overwritten."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("kaiming_uniform_", "uniform_", "normal_"):
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs or {})


@torch.no_grad()
def init_module_weights(module: nn.Module) -> None:
    """Initialize `module` and its descendants randomly. A module that has an `init_weights` method handles itself.

    The traversal order determines the random draws, and therefore the result of every seeded run.
    """
    if init_weights := getattr(module, "init_weights", None):
        init_weights()
        return
    if isinstance(module, nn.Linear | nn.Embedding):
        init_truncated_normal(module.weight)
    if isinstance(module, nn.Linear) and module.bias is not None:
        module.bias.zero_()
    for child in module.children():
        init_module_weights(child)


def init_truncated_normal(weight: Tensor) -> None:
    nn.init.trunc_normal_(weight, std=INITIALIZER_RANGE, a=-2 * INITIALIZER_RANGE, b=2 * INITIALIZER_RANGE)


@torch.no_grad()
def init_embeddings(embeddings: nn.Embedding, word_vectors: Tensor) -> float:
    """Mix `word_vectors` into random `embeddings`, and return their approximate standard deviation.

    An embedding is otherwise learned only from the occurrences of its own token, and most tokens are rare.
    """
    embeddings.weight.mul_(_RANDOM_EMBEDDING_FRACTION).add_(word_vectors, alpha=_WORD_VECTOR_NORM)
    return _WORD_VECTOR_NORM * embeddings.embedding_dim**-0.5


def project_embeddings(embeddings: Tensor, embedding_size: int) -> Tensor:
    """Return [vocab_size, embedding_size] word vectors of unit norm: the leading principal subspace of `embeddings`."""
    centered = embeddings - embeddings.mean(0)
    rank = min(embedding_size, embeddings.shape[1])
    components = torch.linalg.eigh(centered.T @ centered).eigenvectors[:, -rank:]
    # Unlike the components, a random orthogonal basis of their subspace has no signs that depend on rounding.
    random_matrix = components @ components.T @ torch.randn(embeddings.shape[1], embedding_size)
    left_vectors, _, right_vectors = torch.linalg.svd(random_matrix)
    return normalize(centered @ (left_vectors[:, :rank] @ right_vectors[:rank]))


def compute_ppmi_embeddings(token_ids: np.ndarray, vocab_size: int, embedding_size: int) -> Tensor:
    """Return [vocab_size, embedding_size] word vectors of about unit norm (Levy and Goldberg, 2014).

    They span the leading subspace of the token-context PPMI matrix. Subspace iteration finds it, because the signs of
    an SVD would depend on rounding.
    """
    rows, columns, values = _compute_ppmi(token_ids, vocab_size)
    multiply = _build_sparse_matmul(rows, columns, values, vocab_size)
    multiply_transposed = _build_sparse_matmul(columns, rows, values, 2 * vocab_size)
    rank = min(embedding_size, _MAX_PPMI_RANK, vocab_size - 1)
    vectors = torch.randn(vocab_size, 1 + rank)
    for _ in range(_SUBSPACE_ITERATION_COUNT):
        vectors = multiply(torch.linalg.qr(multiply_transposed(vectors)).Q)
    # The first component encodes little but token frequency.
    vectors = normalize(vectors[:, 1:])
    # A random orthogonal projection spreads the components evenly over all dimensions.
    projection = torch.linalg.qr(torch.randn(embedding_size, rank)).Q.T
    return (vectors - vectors.mean(0)) @ projection


def _compute_ppmi(token_ids: np.ndarray, vocab_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the token ids, context ids and values of the positive pointwise mutual information matrix.

    A context is an adjacent token. Left contexts are offset by `vocab_size`, to distinguish them from right contexts.
    """
    bigrams, bigram_counts = np.unique(token_ids[:-1].astype(np.int64) * vocab_size + token_ids[1:], return_counts=True)
    left_ids, right_ids = (ids.astype(np.int32) for ids in np.divmod(bigrams, vocab_size))
    rows = np.r_[left_ids, right_ids]
    columns = np.r_[right_ids, left_ids + vocab_size]
    counts = np.r_[bigram_counts, bigram_counts]
    token_counts = np.bincount(rows, counts)
    context_counts = np.bincount(columns, counts) ** _CONTEXT_SMOOTHING
    ratios = counts / token_counts[rows] * context_counts.sum() / context_counts[columns]
    is_positive = ratios > 1
    return rows[is_positive], columns[is_positive], np.log(ratios[is_positive], dtype=np.float32)


def _build_sparse_matmul(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, row_count: int
) -> Callable[[Tensor], Tensor]:
    """Return a function that left-multiplies a dense matrix by the sparse matrix with the given entries."""
    sorted_rows, order = torch.from_numpy(rows).sort(stable=True)
    row_offsets = torch.searchsorted(sorted_rows, torch.arange(row_count, dtype=torch.int32), out_int32=True)
    sorted_columns = torch.from_numpy(columns)[order]
    sorted_values = torch.from_numpy(values)[order]

    def multiply(dense: Tensor) -> Tensor:
        return embedding_bag(
            sorted_columns, dense.contiguous(), row_offsets, mode="sum", per_sample_weights=sorted_values
        )

    return multiply
