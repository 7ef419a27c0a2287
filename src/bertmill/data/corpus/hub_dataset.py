"""Streams a corpus from the Hugging Face Hub with `datasets`. Only bertmill's own shards are stored on disk."""

__lazy_modules__ = ["huggingface_hub"]

import logging
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub

from bertmill.config.schema import CorpusConfig
from bertmill.data.corpus.columns import TextExtractor
from bertmill.data.files.text import ParseError
from bertmill.runtime.errors import UserError
from bertmill.runtime.hashing import compute_fingerprint
from bertmill.storage.atomic import read_json, write_json

logger = logging.getLogger(__name__)

_REQUEST_TIMEOUT_SECONDS = 30
_RETRIED_STATUS_CODES = (429, 500, 502, 503, 504)
# The sum exceeds the Hub's rate limit window of 5 minutes.
_RETRY_DELAYS_SECONDS = (2, 10, 30, 90, 180)


@dataclass(frozen=True)
class DatasetPart:
    """One shard of a streaming dataset."""

    revision: str
    shard_index: int
    shard_count: int

    @property
    def has_commit_hash(self) -> bool:
        """Whether `revision` identifies the contents. A branch or tag name does not."""
        return bool(re.fullmatch("[0-9a-f]{40}", self.revision))

    def read_documents(
        self, corpus: CorpusConfig, format_counts: Counter[str], dropped_counts: Counter[str]
    ) -> Iterator[str]:
        """Yield this shard's documents. Count the shard in `format_counts` and dropped content in `dropped_counts`."""
        extractor = TextExtractor(corpus)
        with _add_dataset_context(corpus):
            rows = _load_streaming_dataset(corpus, self.revision).shard(self.shard_count, self.shard_index)
            yield from extractor.extract_texts(enumerate(rows, 1), dropped_counts)
        format_counts[extractor.describe_format("streamed")] += 1


def split_dataset(corpus: CorpusConfig, revision: str) -> list[DatasetPart]:
    """Return one part for each shard of `corpus.dataset` at `revision`."""
    with _add_dataset_context(corpus):
        shard_count = _load_streaming_dataset(corpus, revision).num_shards
    return [DatasetPart(revision, shard_index, shard_count) for shard_index in range(shard_count)]


def resolve_dataset_revision(corpus: CorpusConfig, cache_directory: Path) -> str:
    """Return `corpus.dataset_revision` if it is set, or else the commit hash that is recorded in `cache_directory`.

    The first call records the dataset's latest commit, so later commands neither need the Hub nor see its new commits.
    """
    if corpus.dataset_revision:
        return corpus.dataset_revision
    record_path = cache_directory / f"{compute_fingerprint(corpus.dataset)}.revision"
    if record_path.exists():
        return read_json(record_path, "Delete it to use the dataset's latest commit.")["revision"]
    with _add_dataset_context(corpus):
        request = partial(huggingface_hub.dataset_info, str(corpus.dataset), timeout=_REQUEST_TIMEOUT_SECONDS)
        revision = str(_call_with_retries(request).sha)
    # A read-only working directory can still be planned.
    with suppress(OSError):
        cache_directory.mkdir(parents=True, exist_ok=True)
        write_json(record_path, {"dataset": corpus.dataset, "revision": revision})
        logger.info(f"corpus.dataset={corpus.dataset} is pinned to commit {revision} in {record_path}")
    return revision


def _load_streaming_dataset(corpus: CorpusConfig, revision: str) -> Any:
    # `datasets` is slow to import.
    from datasets import load_dataset

    load = partial(load_dataset, corpus.dataset, corpus.dataset_config, split=corpus.dataset_split)
    return _call_with_retries(partial(load, revision=revision, streaming=True))


def _call_with_retries[Result](request: Callable[[], Result]) -> Result:
    """Call `request`, and retry after a rate limit or a server error. The Hub's client retries only some requests."""
    for delay_seconds in _RETRY_DELAYS_SECONDS:
        try:
            return request()
        except huggingface_hub.errors.HfHubHTTPError as error:
            status_code = getattr(error.response, "status_code", None)
            if status_code not in _RETRIED_STATUS_CODES:
                raise
            logger.warning(f"The Hub responded with HTTP {status_code}. Retrying in {delay_seconds} s.")
            time.sleep(delay_seconds)
    return request()


@contextmanager
def _add_dataset_context(corpus: CorpusConfig) -> Iterator[None]:
    """Convert any error to a UserError that names `corpus.dataset`."""
    try:
        yield
    except ParseError as error:
        raise UserError(
            f"corpus.dataset={corpus.dataset}, row {error.line_number:,} of a shard: {error.message}"
        ) from None
    except Exception as error:
        # The exceptions of `huggingface_hub` and `datasets` have no common base class.
        reason = " ".join(str(error).split())
        raise UserError(
            f"corpus.dataset={corpus.dataset} cannot be streamed: {reason[:400]} "
            "Also check corpus.dataset_config and corpus.dataset_split."
        ) from None
